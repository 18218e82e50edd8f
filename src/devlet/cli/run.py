"""`devlet run`."""

import asyncio
import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET, Options
from devlet.cli import flags
from devlet.model.errors import ConfigError

if TYPE_CHECKING:
    from devlet.config.entry import ApiChoice


class Api(enum.StrEnum):
    DEVICE_PLUGIN = "device-plugin"
    DRA = "dra"
    BOTH = "both"


class Level(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"
    # generic-device-plugin's other words.
    ALL = "all"
    WARN = "warn"
    NONE = "none"


_PYTHON_LEVELS = {Level.ALL: "debug", Level.WARN: "warning", Level.NONE: "critical"}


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
    from devlet.agent import logs
    from devlet.agent.agent import Agent, run_until_signalled

    source = flags.source(driver, config, devices, domain)
    options = Options(
        node_name=flags.node_name(node_name),
        api=cast("ApiChoice | None", api and api.value),
        kubeconfig=flags.kubeconfig_path(kubeconfig),
        kubelet_dir=kubelet_dir,
        device_plugin_dir=device_plugin_dir,
        cdi_dir=cdi_dir,
        nri_socket=nri_socket,
        host_root=host_root,
        listen=flags.listen_address(listen),
        listen_grpc=flags.listen_address(listen_grpc, "--listen-grpc"),
    )
    logs.configure(_PYTHON_LEVELS.get(log_level, log_level), as_json=log_format is flags.Output.JSON)
    if program is None:
        asyncio.run(run_until_signalled(Agent(source.load(), options, source).run))
        return
    from devlet.agent.programs import Programs

    if options.listen_grpc:
        raise ConfigError("a program serves no gRPC probes; use --listen in place of --listen-grpc")
    asyncio.run(run_until_signalled(Programs(program, source.load(), options).run))
