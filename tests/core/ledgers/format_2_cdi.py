"""What format-2-cdi.db holds: a device whose edits name vendors' CDI devices."""

from devlet.model.edits import Edits

EDITS = Edits(cdi_devices=["vendor.example.com/npu=0", "vendor.example.com/firmware=v2"])
