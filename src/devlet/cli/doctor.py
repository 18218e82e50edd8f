"""The command `devlet doctor`: its options, and the printing of its report as text or JSON.

The checks themselves are in `devlet.doctor`. They are imported only when this command runs, so that an agent does not
pay for them in memory. The exit status is 1 if any check has a finding.
"""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from devlet.agent.options import Options
from devlet.cli import flags
from devlet.cli.cluster import agent_namespace_option
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_label, is_dns_subdomain, printable

if TYPE_CHECKING:
    from devlet.model.doctor import Result

_MARKS = {"ok": ("ok", "green"), "finding": ("FINDING", "red"), "not-checked": ("not checked", "yellow")}


def _parse_pod(given: str) -> tuple[str, str]:
    namespace, _, name = given.partition("/")
    if not (is_dns_label(namespace) and is_dns_subdomain(name)):
        raise ConfigError(f"--pod {given!r:.80} is not NAMESPACE/NAME; write it like default/web")
    return namespace, name


async def _examine(
    options: Options, entries: Sequence[Entry] | None, pod: tuple[str, str] | None, agent_namespace: str
) -> list["Result"]:
    from devlet.kube.access import Access

    async with contextlib.aclosing(Access(options.kubeconfig, options.node_name)) as access:
        if pod:
            from devlet.doctor.pod import examine_pod

            return await examine_pod(options, *pod, access, agent_namespace)
        from devlet.doctor.node import examine_node

        return await examine_node(options, entries, access)


def _print_report(results: Sequence["Result"]) -> None:
    """Messages quote text from the cluster, so control characters are escaped before they reach the terminal."""
    width = max(len(each.check) for each in results)
    for each in results:
        mark, colour = _MARKS[each.result]
        click.echo(f"{click.style(f'{mark:<11}', fg=colour)}  {each.check:<{width}}  {printable(each.message)}")
        if each.fix:
            click.echo(f"{'':<{width + 15}}fix: {printable(each.fix)}")


@click.command()
@flags.config_source()
@click.option("--pod", metavar="NAMESPACE/NAME", help="Do not check the node. Say why this pod has no working device.")
@agent_namespace_option
@flags.api
@flags.node_name
@flags.kubeconfig(
    "The credentials for the API server. The default is the pod's own token. With --pod, ~/.kube/config is tried first."
)
@flags.kubelet_dir
@flags.device_plugin_dir
@flags.cdi_dir
@flags.nri_socket
@flags.no_host_shell
@flags.host_root
@flags.output
def doctor(
    source: Source,
    pod: str | None,
    agent_namespace: str,
    node_name: str | None,
    kubeconfig: str | None,
    output: str,
    **other_options: Any,
) -> None:
    """Check that this node can serve devices, or say why a pod has none.

    The checks change nothing.

    Example: devlet doctor --config devlet.yaml

    Example: devlet doctor --pod default/web
    """
    options = Options(
        # --pod may run on a workstation, whose host name need not be a valid node name.
        node_name=(node_name or os.uname().nodename.lower()) if pod else flags.checked_node_name(node_name),
        kubeconfig=flags.existing_kubeconfigs(kubeconfig),
        **other_options,
    )
    entries = source.load() if pod is None and not source.is_empty else None
    if pod and not options.kubeconfig and os.path.isfile(own := os.path.expanduser("~/.kube/config")):
        options = replace(options, kubeconfig=own)
    results = asyncio.run(_examine(options, entries, None if pod is None else _parse_pod(pod), agent_namespace))
    if output == "json":
        print(json.dumps({"checks": [asdict(each) for each in results]}, indent=2))
    else:
        _print_report(results)
    if any(each.result == "finding" for each in results):
        sys.exit(1)
