"""`devlet devices`: a dry run of a config or, without a config, a survey of this machine's hardware.

A dry run starts each driver of the config and runs its `discover` once. It talks to no kubelet and writes nothing. The
survey comes from the built-in drivers that have a `survey.py`, and ends with a config that offers what they found.
"""

import asyncio
import json
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import yaml

from devlet.agent.placement import fits_name
from devlet.cli import flags
from devlet.cli.tables import print_table
from devlet.config import Entry
from devlet.config.source import Source
from devlet.drivers import optional_modules
from devlet.model.driver import Host
from devlet.model.names import printable
from devlet.platform.root import HostRoot


def _what_a_container_gets(device: dict[str, Any]) -> str:
    def shown(item: dict[str, Any]) -> str:
        moved = item["hostPath"] and item["hostPath"] != item["containerPath"]
        return str(item["containerPath"]) + (f" (from {item['hostPath']})" if moved else "")

    if device["fault"]:
        return f"nothing: {device['fault']}"
    variables = [f"{name}={value}" for name, value in device["env"].items()]
    paths = [*map(shown, device["deviceNodes"]), *(f"mount {shown(m)}" for m in device["mounts"])]
    return ", ".join([*paths, *variables, *(f"CDI device {name}" for name in device["cdiDevices"])])


def _print_report(report: dict[str, Any]) -> None:
    rows = [
        [each["resource"], each["id"], str(each["shares"]), _what_a_container_gets(each)] for each in report["devices"]
    ]
    notes = [f"{report['domain']}/{resource}: {count}" for resource, count in report["resources"].items()]
    notes += ["containers also get whatever the driver's prepare returns"] * report["prepares"]
    warnings = [f"it cannot discover: {report['error']}"] if report["error"] else []
    warnings += [f"not offered: {each['name']}: {each['reason']}" for each in report["skipped"]]
    warnings += [*report["warnings"], *dict.fromkeys(note for device in report["devices"] for note in device["notes"])]
    print_table(report["name"], ["RESOURCE", "DEVICE", "SHARES", "A CONTAINER GETS"], rows, warnings, notes)


def _print_permitted(reports: Sequence[dict[str, Any]]) -> None:
    """KubeVirt has one such setting for the cluster, so the lists of all entries are joined."""
    lists: dict[str, list[Any]] = {}
    for report in reports:
        for key, items in report["permittedHostDevices"].items():
            lists.setdefault(key, []).extend(items)
    if lists:
        print("# For virtual machines, add this to spec.configuration of the KubeVirt object.")
        print(yaml.safe_dump({"permittedHostDevices": lists}, sort_keys=False), end="")


def _candidates(entries: Sequence[Entry], node: str) -> list[Entry]:
    """Return the entries that may run on this node. Of the entries with one name, the first that fits the node runs.

    Only the cluster knows the node's labels, so an entry that asks for labels is shown and hides no later entry.
    """
    taken_names: set[str] = set()
    candidates = []
    for entry in entries:
        if fits_name(entry, node) and entry.name not in taken_names:
            candidates.append(entry)
            if not entry.when.labels:
                taken_names.add(entry.name)
    return candidates


def _survey(host: Host, output: str) -> None:
    by_module = {module: module.survey(host) for module in optional_modules("survey")}
    general = [module for module in by_module if getattr(module, "IS_GENERAL", False)]
    taken = {node for module, own in by_module.items() if module not in general for each in own for node in each.nodes}
    by_module |= {module: [each for each in by_module[module] if taken.isdisjoint(each.nodes)] for module in general}
    found = [each for own in by_module.values() for each in own]
    if output == "json":
        print(json.dumps({"found": [asdict(each) for each in found]}, indent=2))
        return
    rows = [[each.resource, each.kind, each.description, ", ".join(each.nodes)] for each in found]
    warnings = [f"{each.resource}: {each.warning}" for each in found if each.warning]
    print_table(f"Devices on {host.name}", ["RESOURCE", "KIND", "DESCRIPTION", "NODES"], rows, warnings)
    if found:
        entries = "\n".join(module.example_entry(own) for module, own in by_module.items() if own)
        print("# Save this as devlet.yaml, and keep only what pods may have: any namespace can ask for these.")
        print("drivers:\n" + textwrap.indent(entries, "  "))


@click.command()
@flags.config_source()
@flags.node_name
@flags.kubelet_dir
@flags.host_root
@flags.output
def devices(source: Source, node_name: str | None, kubelet_dir: str, host_root: Path, output: str) -> None:
    """List this machine's devices, or show what a config matches.

    With a config or a driver, this also says why a device is not offered. It changes nothing.

    Example: devlet devices --config devlet.yaml
    """
    from devlet.agent.dryrun import DryHost, dry_run

    node, root = flags.checked_node_name(node_name), HostRoot(host_root.resolve())
    if source.is_empty:
        _survey(DryHost(node, root, "/"), output)
        return
    reports = []
    for entry in _candidates(source.load(), node):
        report = asyncio.run(dry_run(entry, DryHost(node, root, f"{kubelet_dir}/plugins/{entry.name}/data")))
        if entry.when.labels:
            labels = ", ".join(f"{name}={value}" for name, value in entry.when.labels.items())
            report["warnings"].insert(0, f"{entry.place}: this entry applies only if the node has the labels {labels}")
        reports.append(report)
    if output == "json":
        print(json.dumps({"drivers": reports}, indent=2))
    elif not reports:
        print(printable(f"no entry's 'when' fits the node {node}; pass --node-name to see another's"))
    else:
        for report in reports:
            _print_report(report)
        _print_permitted(reports)
    if any(report["error"] for report in reports):
        sys.exit(1)
