"""The `vfio` driver's lines of `devlet doctor`: what the node needs before any group can be given out.

Why one group is not offered is left to `devlet devices`.
"""

import devlet
from devlet.drivers.vfio.settings import VfioRule, VfioSettings
from devlet.hardware import iommu, pci_devices
from devlet.hardware.memlock import check_memory_lock
from devlet.model.doctor import Result, finding, ok

_TURN_ON = (
    "turn on VT-d, AMD-Vi or the SMMU in the firmware, add intel_iommu=on to the kernel's command line on Intel, and "
    "reboot; a node that is a virtual machine needs a virtual IOMMU"
)


def _check_iommu(host: devlet.Host) -> Result:
    groups = {group.number: group for function in pci_devices(host) if (group := function.iommu_group)}
    if count := sum(group.is_isolated for group in groups.values()):
        return ok("iommu", f"the IOMMU is on, with {count} groups of PCI functions")
    if groups or iommu.allows_no_iommu(host):
        return finding("iommu", f"VFIO is in no-IOMMU mode: it offers a device, but {iommu.NO_IOMMU_WARNING}", _TURN_ON)
    return finding("iommu", "no PCI function has an IOMMU group, so VFIO can give out none", _TURN_ON)


def _drivers_for(host: devlet.Host, rule: VfioRule) -> list[str]:
    matched = [each for each in pci_devices(host) if any(match.matches(each) for match in rule.pci_matches)]
    if rule.bind and matched:
        return [rule.vfio_driver or iommu.variant_module(host, each) or iommu.VFIO_PCI for each in matched]
    return [] if any(map(iommu.is_on_vfio, matched)) else [rule.vfio_driver or iommu.VFIO_PCI]


def _check_modules(host: devlet.Host, settings: VfioSettings) -> Result:
    rules = [rule for rule in settings.resources.values() if rule.pci]
    drivers = dict.fromkeys(driver for rule in rules for driver in _drivers_for(host, rule))
    missing = [driver for driver in drivers if not iommu.loaded_driver(host, driver)]
    if not (missing or host.path(iommu.CONTAINER_NODE).exists()):
        missing = ["vfio"]
    if not missing:
        return ok("vfio-modules", "VFIO's kernel modules are loaded")
    fix = f"run 'modprobe -a {' '.join(missing)}' on the node, and add each name to a file in /etc/modules-load.d"
    return finding("vfio-modules", f"the kernel has not loaded {' or '.join(missing)}", fix)


def check_node(host: devlet.Host, settings: VfioSettings) -> list[Result]:
    # A mediated device's group is made by its parent's driver, and needs no IOMMU.
    has_pci_rule = any(rule.pci for rule in settings.resources.values())
    results = [_check_iommu(host)] if has_pci_rule else []
    return [*results, _check_modules(host, settings), check_memory_lock(host, "VFIO")]
