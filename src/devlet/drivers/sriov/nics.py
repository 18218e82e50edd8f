"""What both plugins ask about a PCI function that is a NIC, and the names that they go by."""

from devlet.hardware import PciDevice
from devlet.model.extensions import Replaced

NETWORK_CLASS = "02"
SRIOV_PLUGIN = Replaced("sriov.intel.com", "intel.com", {})
RDMA_PLUGIN = Replaced("shared-rdma.rdma", "rdma", {})
# The numbers are ARPHRD_ETHER and ARPHRD_INFINIBAND, and the names are those of `ip link`.
_LINK_TYPES = {"1": "ether", "32": "infiniband"}
_LINK_TYPES_BY_CLASS = {"0200": "ether", "0207": "infiniband"}


def link_type(function: PciDevice) -> str | None:
    """The answer is the same while the function's interface is in a pod, where the host's sysfs does not show it."""
    parent = function.physical_function
    for interface in function.network_interfaces or (parent.uplinks if parent else ()):
        return _LINK_TYPES.get(interface.read("type", ""))
    return _LINK_TYPES_BY_CLASS.get(function.class_code[:4]) if function.child("net").folder.exists() else None
