"""Lists this machine's IOMMU groups and mediated devices for `devlet devices` with no config.

Pasting the suggested config takes nothing from the node: a rule that would bind a function is commented out, and a
function that the node uses gets no rule. Groups with only bridges and parts of the chipset are not listed.
"""

import contextlib
import re
import textwrap
from collections.abc import Iterator, Sequence

import yaml

import devlet
from devlet.drivers.vfio import mediated
from devlet.drivers.vfio.groups import Group, members_with, model_of
from devlet.drivers.vfio.host_use import HostUse
from devlet.drivers.vfio.settings import PciMatch, VfioRule
from devlet.hardware import IommuGroup, PciDevice, iommu, pci_devices
from devlet.hardware.mdev import mediated_devices
from devlet.model.extensions import SurveyLine
from devlet.model.names import printable

# By the start of the class code, the kinds of function that are usually passed through.
_KINDS = {"01": "storage", "02": "nic", "03": "gpu", "04": "media", "0b40": "accelerator", "0c03": "usb"}
_KINDS |= {"12": "accelerator"}


def _kind(function: PciDevice) -> str | None:
    return next((kind for start, kind in _KINDS.items() if function.class_code.startswith(start)), None)


def _group(host: devlet.Host, group: IommuGroup, first: PciDevice, use: HostUse) -> SurveyLine:
    bind = not iommu.is_on_vfio(first)
    match = {"vendor": first.vendor, "device": first.product, **({} if bind else {"driver": first.driver or ""})}
    rule = VfioRule(PciMatch(**match), bind=bind)
    members = members_with(first)
    problem = Group.of_rule(host, rule, first, list(filter(rule.pci_matches[0].matches, members))).problem(use)
    listed = ", ".join(f"{each.name} ({model_of(each)}, {each.driver or 'no driver'})" for each in members)
    description = f"group {group.number}: {listed}"
    resource = f"{_kind(first) or 'pci'}-{first.vendor}-{first.product}"
    if bind:  # Most of a node's groups are rightly its own, so a problem here deserves no warning.
        config: dict[str, object] = {} if use.of(first) else {"pci": match, "bind": True}
        description += f"; {problem.removeprefix(first.name).lstrip()}" if problem else ""
        return SurveyLine("iommu-group", printable(description), (), resource, config)
    warning = problem or (None if group.is_isolated else iommu.NO_IOMMU_WARNING)
    nodes = tuple(iommu.nodes_of(host, group))
    return SurveyLine("iommu-group", printable(description), nodes, f"vfio-{resource}", {"pci": match}, warning)


def _groups(host: devlet.Host) -> Iterator[SurveyLine]:
    use, seen = HostUse(host), set()
    for function in sorted(pci_devices(host), key=lambda each: not iommu.is_on_vfio(each)):
        with contextlib.suppress(OSError, ValueError):  # It has just been removed.
            group = function.iommu_group
            if group and group.number not in seen and (iommu.is_on_vfio(function) or _kind(function)):
                seen.add(group.number)
                yield _group(host, group, function, use)


def _mediated(host: devlet.Host) -> Iterator[SurveyLine]:
    for mdev in mediated_devices(host):
        with contextlib.suppress(OSError, ValueError):
            try:
                nodes, warning = tuple(mediated.nodes_of(host, mdev)), None
            except devlet.NotYet as reason:
                nodes, warning = (), str(reason)
            resource = "-".join(re.findall("[a-z0-9]+", mdev.type_name.lower()))[:50].rstrip("-") or "mdev"
            description = printable(f"{mdev.name}, type {mdev.type_name}, of {mdev.parent.name}")
            yield SurveyLine("mdev", description, nodes, resource, {"mdev": {"type": mdev.type_name}}, warning)


def survey(host: devlet.Host) -> list[SurveyLine]:
    return [*_groups(host), *_mediated(host)]


def example_entry(found: Sequence[SurveyLine]) -> str:
    """Devices of one model or type are one resource."""
    rules = {each.resource: each.config for each in found if each.config}
    ready = {each.resource for each in found if each.config and not (each.warning or "bind" in each.config)}
    if not rules:
        return "# The node uses every IOMMU group itself."
    lines = ["- type: vfio", "  name: vfio.example.com", "  resources:"]
    for resource, rule in rules.items():
        line = yaml.safe_dump({resource: rule}, default_flow_style=True, sort_keys=False, width=2**20).strip()[1:-1]
        lines.append(f"    # {line}" if ready and resource not in ready else f"    {line}")
    return textwrap.indent("\n".join(lines), "" if ready else "# ")
