"""`devlet run`, as Typer knows it. `shortcut` has the same options, and a test keeps the two alike."""

from pathlib import Path
from typing import Annotated

import typer

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET
from devlet.cli import flags
from devlet.cli.start import Api, Arguments, Level, start


def run(
    driver: flags.DriverArgument = None,
    config: flags.Config = None,
    devices: flags.Devices = None,
    domain: flags.Domain = None,
    api: Annotated[Api | None, typer.Option(envvar="DEVLET_API", help="What to serve, over the config's.")] = None,
    node_name: flags.NodeName = None,
    kubeconfig: Annotated[
        str | None,
        typer.Option(envvar=["DEVLET_KUBECONFIG", "KUBECONFIG"], metavar="FILE", help="Default: the pod's own token."),
    ] = None,
    kubelet_dir: flags.KubeletDir = KUBELET_DIR,
    device_plugin_dir: flags.DevicePluginDir = DEVICE_PLUGIN_DIR,
    cdi_dir: flags.CdiDir = CDI_DIR,
    nri_socket: flags.NriSocket = NRI_SOCKET,
    host_root: flags.HostRootDir = Path("/"),
    listen: Annotated[
        str | None,
        typer.Option(envvar="DEVLET_LISTEN", metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics."),
    ] = None,
    listen_grpc: Annotated[
        str | None, typer.Option(envvar="DEVLET_LISTEN_GRPC", metavar="HOST:PORT", help="Serve gRPC health checks.")
    ] = None,
    program: Annotated[
        str | None,
        typer.Option(envvar="DEVLET_PROGRAM", metavar="NAME", help="Run this program of the driver instead."),
    ] = None,
    log_level: Annotated[Level, typer.Option(envvar="DEVLET_LOG_LEVEL", help="The least that is logged.")] = Level.INFO,
    log_format: Annotated[
        flags.Output, typer.Option(envvar="DEVLET_LOG_FORMAT", help="The form of log lines.")
    ] = flags.Output.TEXT,
) -> None:
    """Serve devices to this node's kubelet.

    Example: devlet run --config devlet.yaml
    """
    start(
        Arguments(
            driver=driver,
            config=config,
            devices=tuple(devices or ()),
            domain=domain,
            api=api,
            node_name=node_name,
            kubeconfig=kubeconfig,
            kubelet_dir=kubelet_dir,
            device_plugin_dir=device_plugin_dir,
            cdi_dir=cdi_dir,
            nri_socket=nri_socket,
            host_root=host_root,
            listen=listen,
            listen_grpc=listen_grpc,
            program=program,
            log_level=log_level,
            log_format=log_format,
        )
    )
