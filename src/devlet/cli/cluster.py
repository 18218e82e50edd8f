"""The commands that work from a workstation: `drain`, and the cluster's side of `status`, `cordon` and `uncordon`.

This module has their options and their output, and `devlet.fleet` does the work. Whatever a node reports is untrusted,
so every line is escaped before it reaches the terminal.
"""

import asyncio
import functools
import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from devlet.cli import KUBECTL_PLUGIN, flags
from devlet.cli.tables import print_table
from devlet.kube.access import Access
from devlet.kube.api import ApiError
from devlet.model.errors import ConfigError, Failure
from devlet.model.names import is_dns_label, is_dns_subdomain, printable, short_list

if TYPE_CHECKING:
    from devlet.fleet.view import Row
    from devlet.kube.client import Client

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """How to reach the agents."""

    kubeconfig: str | None
    context: str | None
    agent_namespace: str

    def run(self, work: Callable[["Client"], Awaitable[T]]) -> T:
        from devlet.kube.client import Client
        from devlet.kube.credentials import Credentials

        own = os.path.expanduser("~/.kube/config")
        kubeconfig = flags.existing_kubeconfigs(self.kubeconfig) or (own if os.path.isfile(own) else None)
        if not kubeconfig and (self.context or not Access(None, "").has_credentials):
            raise ConfigError("there is no ~/.kube/config; pass --kubeconfig, or set $KUBECONFIG")

        async def connected() -> T:
            client = Client(Credentials(kubeconfig, self.context))
            try:
                return await work(client)
            except ApiError as error:
                fix = "; ask the cluster's administrator for that right" if error.status == 403 else ""
                raise Failure(f"{error}{fix}") from None
            finally:
                await client.close()

        return asyncio.run(connected())


def is_kubectl_plugin() -> bool:
    """kubectl runs on a workstation, which has no agent of its own."""
    return click.get_current_context().find_root().info_name == KUBECTL_PLUGIN


def namespace_name(text: str) -> str:
    if not is_dns_label(text):
        raise click.BadParameter("give a namespace's name as 'kubectl get namespaces' shows it")
    return text


def node_name(text: str) -> str:
    if not is_dns_subdomain(text):
        raise click.BadParameter("give a node's name as 'kubectl get nodes' shows it")
    return text


agent_namespace_option = click.option(
    "--agent-namespace",
    envvar="DEVLET_AGENT_NAMESPACE",
    type=namespace_name,
    default="devlet-system",
    metavar="NAME",
    help="The namespace in which devlet is installed.",
)


def connection(command: flags.Callback) -> flags.Callback:
    """Add the options that say how to reach the agents, and pass them to the command as one `remote`."""

    @flags.kubeconfig("Your credentials for the API server. The default is $KUBECONFIG, and then ~/.kube/config.")
    @click.option("--context", metavar="NAME", help="The kubeconfig's context to use.")
    @agent_namespace_option
    @functools.wraps(command)
    def with_remote(kubeconfig: str | None, context: str | None, agent_namespace: str, **values: Any) -> None:
        command(remote=Cluster(kubeconfig, context, agent_namespace), **values)

    return with_remote


def _holder_names(device: "Row") -> Iterator[str]:
    for holder in device["holders"]:
        pods = [f"{pod['namespace']}/{pod['name']}" if pod["name"] else str(pod["uid"]) for pod in holder["pods"]]
        yield from pods or [f"claim {holder['claim']}" if holder["claim"] else "a starting pod"]


def _device_cells(device: "Row") -> list[str]:
    place = [device[key] for key in ("node", "driver", "id", "resource", "state")]
    return [*place, ", ".join(dict.fromkeys(_holder_names(device))), device["reason"] or ""]


def _print_summary(summary: Sequence["Row"]) -> None:
    found = {"free", "held"}.union(*(each["states"] for each in summary))
    shown = [state for state in _states() if state in found]  # a node must not be able to add columns
    counts = [[each["nodes"], each["devices"], *(each["states"].get(state, 0) for state in shown)] for each in summary]
    rows = [[each["driver"], each["resource"], *map(str, row)] for each, row in zip(summary, counts, strict=True)]
    print_table("Resources", ["DRIVER", "RESOURCE", "NODES", "DEVICES", *map(str.upper, shown)], rows)


def _print_agents(status: dict[str, Any]) -> None:
    from devlet.fleet.agents import TURN_ON

    agents = status["agents"]
    rows = [[each["node"], each["installation"], each["state"], each["reason"]] for each in agents if each["reason"]]
    down = len(rows)
    rows += [
        [each["node"], each["installation"], each["state"], f"{problem['driver']}: {problem['message']}"]
        for each in agents
        for problem in each["problems"]
    ]
    title = f"Agents: {len(agents) - down} up, {down} down"
    if rows:
        print_table(title, ["NODE", "INSTALLATION", "STATE", "PROBLEM"], sorted(rows))
    else:
        print(title)
    if nodes := status["nodesWithoutAgent"]:
        print(printable(f"! no agent reports from {short_list(nodes)}"))
    if names := status["installationsWithoutClusterView"]:
        print(printable(f"! the cluster view is off for {short_list(names)}; {TURN_ON}"))


def _state(text: str) -> str:
    if text not in _states():
        raise click.BadParameter(f"{text!r:.40} is not one of {', '.join(_states())}")
    return text


def _states() -> tuple[str, ...]:
    from devlet.agent.per_driver.commands import DEVICE_STATES
    from devlet.fleet.view import DOWN

    return (*DEVICE_STATES, DOWN)


def with_cluster_status(local: flags.Callback) -> flags.Callback:
    """Give the node's own `status` the option --cluster, and the options that imply it."""

    @click.option("--cluster", is_flag=True, help="Show every node, through the API server. Each filter implies this.")
    @click.option("--node", type=node_name, metavar="NAME", help="Show only this node.")
    @click.option("--driver", "drivers", multiple=True, metavar="NAME", help="Show only this driver's devices.")
    @click.option(
        "--namespace",
        "-n",
        "namespaces",
        type=namespace_name,
        multiple=True,
        metavar="NAME",
        help="Show only the devices that are held in this namespace.",
    )
    @click.option("--state", "states", type=_state, multiple=True, metavar="STATE", help="Show only this state.")
    @click.option("--summary", is_flag=True, help="Show the cluster's counts by resource, and no list of devices.")
    @connection
    @functools.wraps(local)
    def status(remote: Cluster, cluster: bool, node: str | None, summary: bool, **values: Any) -> None:
        filters = {name: values.pop(name) for name in ("drivers", "namespaces", "states")}
        if cluster or node or summary or remote.context or any(filters.values()) or is_kubectl_plugin():
            _print_status(remote, node, filters, summary_only=summary, as_json=values["output"] == "json")
        else:
            local(**values)

    return status


def _print_status(
    remote: Cluster, node: str | None, filters: dict[str, Sequence[str]], *, summary_only: bool, as_json: bool
) -> None:
    from devlet.agent.node_status import is_broken
    from devlet.fleet.agents import find_agents
    from devlet.fleet.view import Filters, cluster_status

    fleet = remote.run(lambda client: find_agents(client, remote.agent_namespace, node))
    status = cluster_status(fleet, Filters(**filters))
    if as_json:
        print(json.dumps({key: value for key, value in status.items() if key != "devices" or not summary_only}))
    else:
        if not summary_only:
            headings = ["NODE", "DRIVER", "DEVICE", "RESOURCE", "STATE", "PODS", "REASON"]
            print_table("Devices", headings, [_device_cells(device) for device in status["devices"]])
        if summary_only or status["summary"]:
            _print_summary(status["summary"])
        _print_agents(status)
    has_failing_agent = any(agent["reason"] or agent["problems"] for agent in status["agents"])
    if has_failing_agent or any(map(is_broken, status["devices"])):
        sys.exit(1)


def ask_node(
    remote: Cluster,
    node: str,
    driver: str,
    command: Literal["cordon", "uncordon"],
    device: str,
    reason: str | None = None,
) -> dict[str, Any]:
    from devlet.fleet.remote import find_driver

    async def ask(client: "Client") -> dict[str, Any]:
        return await (await find_driver(client, remote.agent_namespace, node, driver)).ask(command, device, reason)

    return remote.run(ask)


def _say(line: str) -> None:
    print(printable(line), flush=True)


@click.command()
@click.argument("driver")
@click.argument("id")
@click.option("--node", type=node_name, required=True, metavar="NAME", help="The node that has the device.")
@click.option("--reason", metavar="TEXT", help="Why the device is cordoned.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 7 * 86400),
    default=300,
    metavar="SECONDS",
    help="How long to wait for the release.",
)
@connection
def drain(driver: str, id: str, node: str, reason: str | None, timeout: int, remote: Cluster) -> None:
    """Cordon a device, evict the pods that hold it, and wait for its release.

    The evictions respect disruption budgets. The device stays cordoned until you run 'devlet uncordon'.

    Example: devlet drain gpu.example.com gpu-0 --node worker-1 --reason "fan swap"
    """
    from devlet.fleet.drain import Drain
    from devlet.fleet.remote import find_driver

    async def cordon_and_evict(client: "Client") -> None:
        found = await find_driver(client, remote.agent_namespace, node, driver)
        if warning := (await found.ask("cordon", id, reason, draining=True))["warning"]:
            # A replacement pod could still be sent to the device.
            raise Failure(f"{id} is cordoned, but nothing was evicted, as {warning:.500}; run the command again")
        _say(f"{id} on {node} is cordoned")
        await Drain(found, id, _say).run(timeout)
        _say(f"{id} on {node} is drained")

    remote.run(cordon_and_evict)
