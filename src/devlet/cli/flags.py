"""The options that several commands share."""

import enum
import posixpath
from pathlib import Path
from typing import Annotated

import typer

from devlet.config.source import Source


class Output(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def host_path(path: str) -> str:
    if not path.startswith("/"):
        raise typer.BadParameter("give an absolute path, as the host knows it")
    return posixpath.normpath(path)


DriverArgument = Annotated[str | None, typer.Argument(metavar="[FILE.py:Class | module:Class]", show_default=False)]
Config = Annotated[Path | None, typer.Option(envvar="DEVLET_CONFIG", metavar="FILE", help="A config file.")]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", metavar="YAML", help="A device as generic-device-plugin takes it. Repeatable."),
]
Domain = Annotated[
    str | None,
    typer.Option("--domain", envvar="DEVLET_DOMAIN", metavar="DOMAIN", help="generic-device-plugin's resource domain."),
]
NodeName = Annotated[
    str | None,
    typer.Option(envvar=["DEVLET_NODE_NAME", "NODE_NAME"], metavar="NAME", help="Default: the host name."),
]
KubeletDir = Annotated[
    str, typer.Option(envvar="DEVLET_KUBELET_DIR", metavar="DIR", callback=host_path, help="The kubelet's --root-dir.")
]
DevicePluginDir = Annotated[
    str,
    typer.Option(
        "--device-plugin-dir",
        "--plugin-directory",  # generic-device-plugin's name for it
        envvar="DEVLET_DEVICE_PLUGIN_DIR",
        metavar="DIR",
        callback=host_path,
        help="Holds kubelet.sock.",
    ),
]
CdiDir = Annotated[
    str, typer.Option(envvar="DEVLET_CDI_DIR", metavar="DIR", callback=host_path, help="Where the runtime reads CDI.")
]
NriSocket = Annotated[
    str,
    typer.Option(
        envvar="DEVLET_NRI_SOCKET", metavar="PATH", callback=host_path, help="The runtime's, for sandbox hooks."
    ),
]
HostRootDir = Annotated[
    Path,
    typer.Option(
        envvar="DEVLET_HOST_ROOT",
        metavar="DIR",
        exists=True,
        file_okay=False,
        help="Where the host's files are mounted.",
    ),
]
OutputFormat = Annotated[Output, typer.Option("--output", "-o", help="The report's format.")]


def source(driver: str | None, config: Path | None, devices: list[str] | None, domain: str | None) -> Source:
    return Source(driver, config, tuple(devices or ()), domain)
