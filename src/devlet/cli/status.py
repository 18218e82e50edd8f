"""The subcommands that talk to a running agent on this node: `status`, `clear`, and those that drivers add.

The agent has one control socket for each driver, in that driver's folder under the kubelet's `plugins`. Only the
agent's own user can open it. A "holder" is a pod or a claim that has a device. A quarantined device goes to nobody
new until it is cleared. The "ledger" is the agent's record of holders on the node's disk.
"""

import json
import sys
from pathlib import Path
from typing import Any

import click

from devlet.agent.control import SOCKET_NAME, ask
from devlet.agent.node_status import driver_statuses, is_sound
from devlet.cli import flags
from devlet.cli.cluster import with_cluster_status
from devlet.cli.tables import print_table
from devlet.model.errors import Failure
from devlet.model.extensions import ControlRequest
from devlet.model.names import printable
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot


def agent_sockets(host_root: Path, kubelet_dir: str) -> dict[str, Path]:
    """Return the control socket of each driver that has one, by the driver's name."""
    plugins = HostRoot(host_root.resolve()).path(f"{kubelet_dir}/plugins")
    try:
        paths = {name: plugins / name / SOCKET_NAME for name in sorted(names_in(plugins))}
        found = {name: path for name, path in paths.items() if path.is_socket()}
    except PermissionError:
        raise Failure(f"cannot look in {plugins}; run this as root, or in the agent's pod") from None
    if not found:
        raise Failure(f"no agent is running under {plugins}; start one, or pass its --kubelet-dir and --host-root")
    return found


def _local_drivers(host_root: Path, kubelet_dir: str) -> list[dict[str, Any]]:
    try:
        drivers = list(driver_statuses(HostRoot(host_root.resolve()), kubelet_dir).values())
    except PermissionError:
        raise Failure(f"cannot look in {kubelet_dir}/plugins; run this as root, or in the agent's pod") from None
    if not drivers:
        agent_sockets(host_root, kubelet_dir)  # raises, and says where it has looked
    return drivers


def ask_driver(host_root: Path, kubelet_dir: str, driver: str, **request: object) -> Any:
    found = agent_sockets(host_root, kubelet_dir)
    if driver not in found:
        raise Failure(f"no agent serves {driver!r:.80} here; the drivers are {', '.join(found)}")
    try:
        return ask(found[driver], **request)
    except OSError as error:
        raise Failure(f"the agent for {driver} does not answer ({error.strerror or error}); is it running?") from None


def sent_to_agent(declared: click.Command) -> click.Command:
    """Wrap a driver's subcommand, which only returns a `ControlRequest`, so that it sends that request."""

    @click.command(declared.name, help=declared.help, params=list(declared.params))
    @flags.kubelet_dir
    @flags.host_root
    def send(kubelet_dir: str, host_root: Path, **values: Any) -> None:
        request: ControlRequest = click.get_current_context().invoke(declared, **values)
        ask_driver(host_root, kubelet_dir, request.driver, command=declared.name, **request.arguments)
        print(printable(request.outcome))

    return send


def _device_rows(driver: dict[str, Any]) -> list[list[str]]:
    rows = []
    for device in driver["devices"]:
        holders = device["holders"]
        names = [f"claim {h['claim']}" if h["claim"] else f"pod {h['pod'] or ','.join(h['podUids'])}" for h in holders]
        apis = ", ".join(sorted({holder["api"] for holder in holders}))
        rows.append([device["id"], device["resource"], device["state"], ", ".join(names), apis, device["reason"] or ""])
    return rows + [[skipped["name"], "", "skipped", "", "", skipped["reason"]] for skipped in driver["skipped"]]


def _sandbox_lines(driver: dict[str, Any]) -> list[str]:
    # A claim with several devices is listed under each of them, but its sandboxes are shown once.
    holders = {holder["allocation"]: holder for device in driver["devices"] for holder in device["holders"]}
    return [
        f"pod {each['pod']}, sandbox {each['id'][:13]}: claim {holder['claim']} is {each['state']}"
        for holder in holders.values()
        for each in holder.get("sandboxes", ())  # an agent of an earlier release does not send this field
    ]


@click.command()
@flags.output
@flags.kubelet_dir
@flags.host_root
@with_cluster_status
def status(output: str, kubelet_dir: str, host_root: Path) -> None:
    """Show every device, who holds it, and why any is out of service.

    The exit status is 1 if a driver has a problem or a device is broken.

    Example: devlet status -o json

    Example: devlet status --cluster --state faulty
    """
    drivers = _local_drivers(host_root, kubelet_dir)
    if output == "json":
        print(json.dumps({"drivers": drivers}, indent=2))
    else:
        for driver in drivers:
            headings = ["DEVICE", "RESOURCE", "STATE", "HOLDER", "API", "REASON"]
            print_table(driver["name"], headings, _device_rows(driver), driver["problems"], _sandbox_lines(driver))
    if not all(map(is_sound, drivers)):
        sys.exit(1)


@click.command()
@click.argument("driver")
@click.argument("id", required=False)
@click.option("--after-loss", is_flag=True, help="In place of ID: lift every quarantine that a lost ledger has caused.")
@flags.kubelet_dir
@flags.host_root
def clear(driver: str, id: str | None, after_loss: bool, kubelet_dir: str, host_root: Path) -> None:
    """Return a device to service as it is.

    This lifts the quarantine of the device ID of DRIVER, and gives up a release hook that keeps failing.

    Example: devlet clear fpga.example.com board-1
    """
    if (id is None) != after_loss:
        raise click.BadParameter("give either a device's id or --after-loss", param_hint="ID")
    if after_loss:
        count = ask_driver(host_root, kubelet_dir, driver, command="clear-doubts")
        print(f"{count} devices are back in service, and new devices are no longer quarantined")
        return
    changed = ask_driver(host_root, kubelet_dir, driver, command="clear", device=id)
    print(printable(f"{id} is back in service" if changed else f"{id} was not out of service; nothing changed"))
