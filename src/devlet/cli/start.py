"""Starts the agent, whichever way the arguments of `devlet run` were read."""

import asyncio
import enum
import gc
from dataclasses import dataclass
from pathlib import Path

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET, Options
from devlet.cli import values
from devlet.config.entry import ApiChoice
from devlet.config.source import Source
from devlet.model.errors import ConfigError


class Api(enum.StrEnum):
    DEVICE_PLUGIN = "device-plugin"
    DRA = "dra"
    BOTH = "both"


def api_choice(api: Api | None) -> ApiChoice | None:
    return None if api is None else api.value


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


@dataclass(frozen=True, kw_only=True)
class Arguments:
    driver: str | None = None
    config: Path | None = None
    devices: tuple[str, ...] = ()
    domain: str | None = None
    api: Api | None = None
    node_name: str | None = None
    kubeconfig: str | None = None
    kubelet_dir: str = KUBELET_DIR
    device_plugin_dir: str = DEVICE_PLUGIN_DIR
    cdi_dir: str = CDI_DIR
    nri_socket: str = NRI_SOCKET
    host_root: Path = Path("/")
    listen: str | None = None
    listen_grpc: str | None = None
    program: str | None = None
    log_level: Level = Level.INFO
    log_format: str = "text"


def start(given: Arguments) -> None:
    from devlet.agent import logs
    from devlet.agent.agent import Agent, run_until_signalled

    gc.freeze()  # the modules stay for good, and each full collection would walk them in the middle of some call
    source = Source(given.driver, given.config, given.devices, given.domain)
    options = Options(
        node_name=values.node_name(given.node_name),
        api=api_choice(given.api),
        kubeconfig=values.kubeconfig_path(given.kubeconfig),
        kubelet_dir=given.kubelet_dir,
        device_plugin_dir=given.device_plugin_dir,
        cdi_dir=given.cdi_dir,
        nri_socket=given.nri_socket,
        host_root=given.host_root,
        listen=values.listen_address(given.listen),
        listen_grpc=values.listen_address(given.listen_grpc, "--listen-grpc"),
    )
    logs.configure(_PYTHON_LEVELS.get(given.log_level, given.log_level), as_json=given.log_format == "json")
    if given.program is None:
        asyncio.run(run_until_signalled(Agent(source.load(), options, source).run))
        return
    from devlet.agent.programs import Programs

    if options.listen_grpc:
        raise ConfigError("a program serves no gRPC probes; use --listen in place of --listen-grpc")
    asyncio.run(run_until_signalled(Programs(given.program, source.load(), options).run))
