"""Lists this machine's SR-IOV cards and RDMA devices for `devlet devices`, each with the config that would offer it.

A card's virtual functions become a resource of the `network` driver. In the kernel's shared mode, an RDMA device that
stays on the node becomes a resource that many pods can have. No suggestion includes RDMA's management nodes.
"""

import re
from collections.abc import Iterator, Sequence

import yaml

import devlet
from devlet import hardware
from devlet.hardware import rdma
from devlet.model.extensions import SurveyLine
from devlet.model.names import printable, short_list

_SHARES = 100


def survey(host: devlet.Host) -> list[SurveyLine]:
    found = [each for function in hardware.pci_devices(host) for each in _sriov(host, function)]
    return found + [each for device in rdma.rdma_devices(host) for each in _rdma(host, device)]


def _resource(prefix: str, name: str) -> str:
    return "-".join([prefix, *re.findall("[a-z0-9]+", name.lower())])[:63].rstrip("-")


def _function(host: devlet.Host, function: hardware.PciDevice) -> str:
    names = [each.name for each in (*function.network_interfaces, *rdma.rdma_devices_of(host, function))]
    return f"{function.name} ({', '.join(names) or function.driver or 'no driver'})"


def _sriov(host: devlet.Host, card: hardware.PciDevice) -> Iterator[SurveyLine]:
    if (total := card.read("sriov_totalvfs", "0")) == "0" or not (uplinks := card.uplinks):
        return
    name, functions = uplinks[0].name, list(card.virtual_functions.values())
    description = f"{card.vendor}:{card.product} at {card.name}, {name}, {len(functions)} of {total} functions"
    description += f": {short_list([_function(host, each) for each in functions])}" if functions else ""
    nodes = rdma.nodes_for(host, [device for each in functions for device in rdma.rdma_devices_of(host, each)])
    warning = None
    if not functions:
        warning = "the card has no virtual functions yet; docs/network.md says how devlet can create them"
    elif not any(each.network_interfaces for each in functions):
        warning = "none of its functions has an interface on the node; they are in pods, or have no network driver"
    yield SurveyLine(
        "sriov", printable(description), tuple(nodes), _resource("vf", name), {"functionsOf": [name]}, warning
    )


def _rdma(host: devlet.Host, device: rdma.RdmaDevice) -> Iterator[SurveyLine]:
    card = device.owner
    if isinstance(card, hardware.PciDevice) and card.physical_function:
        return  # It is listed with its card's functions, and comes with its interface.
    interfaces = [each.name for each in card.uplinks] if isinstance(card, hardware.PciDevice) else []
    interfaces = [device.parent] if device.parent else interfaces
    nodes = tuple(rdma.nodes_for(host, [device]))
    is_exclusive = rdma.is_exclusive(host)
    details = [device.name, "soft RoCE" if device.parent else device.link_layer, *(f"on {n}" for n in interfaces)]
    description = printable(", ".join([*details, f"{'exclusive' if is_exclusive else 'shared'} mode"]))
    warning = None
    if not nodes:
        warning = "it has no verbs node; load the module ib_uverbs"
    elif not interfaces:
        warning = "it has no interface to select it by; for InfiniBand, load the module ib_ipoib"
    elif is_exclusive:
        warning = "in exclusive mode pods cannot share it; offer virtual functions, or its interface, with type network"
    config: dict[str, object] = {"shares": _SHARES, "selectors": {"ifNames": interfaces}}
    yield SurveyLine("rdma", description, nodes, _resource("rdma", device.name), config, warning)


def _lines(found: Sequence[SurveyLine], *head: str) -> list[str]:
    """An entry with nothing but warnings would not load, so all of it is commented out."""
    lines = [each if any(not one.warning for one in found) else f"# {each}" for each in head]
    for each in found:
        line = yaml.safe_dump({each.resource: each.config}, default_flow_style=True, sort_keys=False, width=2**20)
        lines.append(f"    # {line.strip()[1:-1]}  # {each.warning}" if each.warning else f"    {line.strip()[1:-1]}")
    return lines if found else []


def example_entry(found: Sequence[SurveyLine]) -> str:
    """Return the config entries for `found`. A line with a warning is commented out."""
    cards, shared = ([each for each in found if each.kind == kind] for kind in ("sriov", "rdma"))
    return "\n".join(
        _lines(cards, "- type: network", "  name: net.example.com", "  interfaces:")
        + _lines(shared, "- type: host", "  preset: shared-rdma", "  name: rdma.example.com", "  resources:")
    )
