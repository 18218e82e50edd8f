"""`devlet doctor`."""

import asyncio
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET, Options
from devlet.cli import flags, values
from devlet.cli.start import Api, api_choice
from devlet.config.entry import Entry
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_label, is_dns_subdomain, printable

if TYPE_CHECKING:
    from devlet.model.doctor import Result

_MARKS = {"ok": ("ok", "green"), "finding": ("FINDING", "red"), "not-checked": ("not checked", "yellow")}


def _pod_name(given: str) -> tuple[str, str]:
    namespace, _, name = given.partition("/")
    if not (is_dns_label(namespace) and is_dns_subdomain(name)):
        raise ConfigError(f"--pod {given!r:.80} is not NAMESPACE/NAME; write it like default/web")
    return namespace, name


async def _examine(options: Options, entries: Sequence[Entry] | None, pod: tuple[str, str] | None) -> list["Result"]:
    from devlet.kube.access import Access

    access = Access(options.kubeconfig, options.node_name)
    try:
        if pod:
            from devlet.doctor.pod import examine_pod

            return await examine_pod(options, *pod, access)
        from devlet.doctor.node import examine_node

        return await examine_node(options, entries, access)
    finally:
        await access.aclose()


def _print(results: Sequence["Result"]) -> None:
    """Much of the text is the cluster's, so nothing in it may act on the terminal."""
    width = max(len(each.check) for each in results)
    for each in results:
        mark, colour = _MARKS[each.result]
        typer.echo(f"{typer.style(f'{mark:<11}', fg=colour)}  {each.check:<{width}}  {printable(each.message)}")
        if each.fix:
            typer.echo(f"{'':<{width + 15}}fix: {printable(each.fix)}")


def doctor(
    driver: flags.DriverArgument = None,
    config: flags.Config = None,
    devices: flags.Devices = None,
    domain: flags.Domain = None,
    pod: Annotated[
        str | None, typer.Option(metavar="NAMESPACE/NAME", help="Say why this pod has no device instead.")
    ] = None,
    api: Annotated[Api | None, typer.Option(envvar="DEVLET_API", help="What is served, over the config's.")] = None,
    node_name: flags.NodeName = None,
    kubeconfig: Annotated[
        str | None,
        typer.Option(
            envvar=["DEVLET_KUBECONFIG", "KUBECONFIG"],
            metavar="FILE",
            help="Default: the pod's own token; with --pod, ~/.kube/config before that.",
        ),
    ] = None,
    kubelet_dir: flags.KubeletDir = KUBELET_DIR,
    device_plugin_dir: flags.DevicePluginDir = DEVICE_PLUGIN_DIR,
    cdi_dir: flags.CdiDir = CDI_DIR,
    nri_socket: flags.NriSocket = NRI_SOCKET,
    host_root: flags.HostRootDir = Path("/"),
    output: flags.OutputFormat = flags.Output.TEXT,
) -> None:
    """Check that this node is fit to serve devices, or say why a pod has none. It changes nothing.

    Example: devlet doctor --config devlet.yaml

    Example: devlet doctor --pod default/web
    """
    options = Options(
        # A workstation's host name need not be fit for a node.
        node_name=(node_name or os.uname().nodename.lower()) if pod else values.node_name(node_name),
        api=api_choice(api),
        kubeconfig=values.kubeconfig_path(kubeconfig),
        kubelet_dir=kubelet_dir,
        device_plugin_dir=device_plugin_dir,
        cdi_dir=cdi_dir,
        nri_socket=nri_socket,
        host_root=host_root,
    )
    entries = None
    if pod is None and (driver or config or devices):
        entries = flags.source(driver, config, devices, domain).load()
    if pod and not options.kubeconfig and os.path.isfile(own := os.path.expanduser("~/.kube/config")):
        options = replace(options, kubeconfig=own)
    results = asyncio.run(_examine(options, entries, None if pod is None else _pod_name(pod)))
    if output is flags.Output.JSON:
        print(json.dumps({"checks": [asdict(each) for each in results]}, indent=2))
    else:
        _print(results)
    if any(each.result == "finding" for each in results):
        raise typer.Exit(1)
