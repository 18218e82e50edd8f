"""`devlet cordon` and `devlet uncordon`: keep one device from new pods and claims, and offer it again.

The agent that serves the device stores the cordon on its node. Both commands can be repeated without harm.
"""

import json
import sys
from pathlib import Path
from typing import Any

import click

from devlet.cli import flags
from devlet.cli.cluster import Cluster, ask_node, connection, is_kubectl_plugin, node_name
from devlet.cli.status import ask_driver
from devlet.core.cordons import REASON_LIMIT
from devlet.model.names import printable

_node = click.option(
    "--node", type=node_name, metavar="NAME", help="Act on this node through the API server, and not on this machine."
)


def _send(host_root: Path, kubelet_dir: str, remote: Cluster, node: str | None, driver: str, **request: Any) -> Any:
    if node:
        return ask_node(remote, node, driver, **request)
    if remote.context or is_kubectl_plugin():
        raise click.UsageError("say which node has the device, with --node")
    return ask_driver(host_root, kubelet_dir, driver, **request)


def _report(reply: dict[str, Any], outcome: str, output: str) -> None:
    """Print the outcome, then who still holds the device and what else keeps it from new holders."""
    if output == "json":
        print(json.dumps(reply, indent=2))
        return
    lines = [outcome]
    if device := reply["device"]:
        holders = (
            f"claim {h['claim']}" if h["claim"] else f"pod {h['pod'] or '(starting)'}" for h in device["holders"]
        )
        if names := ", ".join(dict.fromkeys(holders)):
            lines.append(f"it stays with {names}")
        lines += filter(None, [device["reason"]])
    print("\n".join(map(printable, lines)))
    if reply["warning"]:
        print(printable(f"devlet: {reply['warning']}"), file=sys.stderr)


def _checked_reason(_: click.Context, __: click.Parameter, reason: str | None) -> str | None:
    if reason and len(reason) > REASON_LIMIT:
        raise click.BadParameter(f"it has {len(reason)} characters; use at most {REASON_LIMIT}")
    return reason


@click.command()
@click.argument("driver")
@click.argument("id")
@click.option("--reason", metavar="TEXT", callback=_checked_reason, help="Shown in status, events and metrics.")
@flags.output
@flags.kubelet_dir
@flags.host_root
@_node
@connection
def cordon(driver: str, id: str, reason: str | None, output: str, **place: Any) -> None:
    """Give a device to nobody new, until it is uncordoned.

    The pods that have the device ID of DRIVER keep it. The cordon outlasts restarts and reboots.

    Example: devlet cordon fpga.example.com board-1 --reason "new firmware"
    """
    reply = _send(driver=driver, command="cordon", device=id, reason=reason, **place)
    _report(reply, f"{id} cordoned" if reply["changed"] else f"{id} was cordoned already; nothing changed", output)


@click.command()
@click.argument("driver")
@click.argument("id")
@flags.output
@flags.kubelet_dir
@flags.host_root
@_node
@connection
def uncordon(driver: str, id: str, output: str, **place: Any) -> None:
    """Offer a cordoned device again.

    Example: devlet uncordon fpga.example.com board-1
    """
    reply = _send(driver=driver, command="uncordon", device=id, **place)
    _report(
        reply, f"{id} uncordoned" if reply["changed"] else f"{id} had no cordon of its own; nothing changed", output
    )
