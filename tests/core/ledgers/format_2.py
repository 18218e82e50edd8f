"""What format-2.db holds: a cordon."""

from devlet.core.cordons import Cordon

CORDONS = {
    "b0": Cordon(
        reason="new firmware",
        since="2026-01-02T03:04:05Z",
        resource="board",
        occupies=("control", "pci/0000:03:00.0"),
        own_hardware=("pci/0000:03:00.0",),
    )
}
