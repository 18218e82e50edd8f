"""`devlet devices`: a dry run of a config, or without one a survey of the machine."""

import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from devlet.cli import flags
from devlet.config import Entry
from devlet.config.source import Source
from devlet.model.names import printable
from devlet.platform.root import HostRoot

if TYPE_CHECKING:
    from devlet.model.driver import Host


def _gets(device: dict[str, Any]) -> str:
    def place(item: dict[str, Any]) -> str:
        moved = item["hostPath"] and item["hostPath"] != item["containerPath"]
        return str(item["containerPath"]) + (f" (from {item['hostPath']})" if moved else "")

    variables = [f"{name}={value}" for name, value in device["env"].items()]
    return ", ".join([*map(place, device["deviceNodes"]), *(f"mount {place(m)}" for m in device["mounts"]), *variables])


def _print_report(report: dict[str, Any]) -> None:
    from devlet.cli.tables import print_table

    rows = [
        [d["resource"], d["id"], str(d["shares"]), f"nothing: {d['fault']}" if d["fault"] else _gets(d)]
        for d in report["devices"]
    ]
    notes = [f"{report['domain']}/{resource}: {count}" for resource, count in report["resources"].items()]
    notes += ["containers also get whatever the driver's prepare returns"] * report["prepares"]
    warnings = [f"it cannot discover: {report['error']}"] if report["error"] else []
    warnings += [f"not offered: {each['name']}: {each['reason']}" for each in report["skipped"]]
    warnings += [*report["warnings"], *dict.fromkeys(note for device in report["devices"] for note in device["notes"])]
    print_table(report["name"], ["RESOURCE", "DEVICE", "SHARES", "A CONTAINER GETS"], rows, warnings, notes)


def _possible(entries: Sequence[Entry], node: str) -> list[Entry]:
    """Those that may win their name here. Labels are the cluster's to know, so such an entry is shown as well."""
    from devlet.agent.placement import fits_name

    settled: set[str] = set()
    possible = []
    for entry in entries:
        if fits_name(entry, node) and entry.name not in settled:
            possible.append(entry)
            if not entry.when.labels:
                settled.add(entry.name)
    return possible


def _survey(host: "Host", output: str) -> None:
    import yaml

    from devlet.cli.tables import print_table
    from devlet.drivers.host.survey import survey

    found = survey(host)
    if output == "json":
        print(json.dumps({"found": [asdict(each) for each in found]}, indent=2))
        return
    rows = [[each.resource, each.kind, each.description, ", ".join(each.nodes)] for each in found]
    print_table(f"Devices on {host.name}", ["RESOURCE", "KIND", "DESCRIPTION", "NODES"], rows)
    if found:
        print("# Save this as devlet.yaml, and keep only what pods may have: any namespace can ask for these.")
        print("drivers:\n  - type: host\n    name: devices.example.com\n    resources:")
        for each in found:
            line = yaml.safe_dump({each.resource: each.config}, default_flow_style=True, sort_keys=False, width=2**20)
            print(f"      {line.strip()[1:-1]}")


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
    for entry in _possible(source.load(), node):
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
    if any(report["error"] for report in reports):
        sys.exit(1)
