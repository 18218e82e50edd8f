"""The options that several subcommands share, as Click decorators, and the checks of their values.

A "host path" is a path as the node itself knows it. In a container, devlet finds it under `--host-root`.
"""

import functools
import os
import posixpath
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET
from devlet.config.source import Source
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_subdomain

Callback = Callable[..., None]
APIS = click.Choice(["device-plugin", "dra", "both"])


def host_path(path: str) -> str:
    """The `type` of an option that takes a host path."""
    if not path.startswith("/"):
        raise click.BadParameter("give an absolute path, as the host knows it")
    return posixpath.normpath(path)


def _host_path_option(*names: str, default: str, help: str, metavar: str = "DIR") -> Callable[[Callback], Callback]:
    variable = "DEVLET_" + names[0].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, type=host_path, default=default, metavar=metavar, help=help)


kubelet_dir = _host_path_option("--kubelet-dir", default=KUBELET_DIR, help="The kubelet's --root-dir.")
device_plugin_dir = _host_path_option(
    "--device-plugin-dir", "--plugin-directory", default=DEVICE_PLUGIN_DIR, help="The folder that holds kubelet.sock."
)
cdi_dir = _host_path_option("--cdi-dir", default=CDI_DIR, help="A folder from which the runtime reads CDI spec files.")
nri_socket = _host_path_option(
    "--nri-socket", default=NRI_SOCKET, metavar="PATH", help="The runtime's NRI socket. Only sandbox hooks need it."
)
host_root = click.option(
    "--host-root",
    envvar="DEVLET_HOST_ROOT",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    metavar="DIR",
    help="The folder where the host's files are mounted.",
)
node_name = click.option(
    "--node-name",
    envvar=["DEVLET_NODE_NAME", "NODE_NAME"],
    metavar="NAME",
    help="The name of this node's Node object. The default is the host name.",
)
api = click.option("--api", envvar="DEVLET_API", type=APIS, help="The APIs to serve. This overrides the config.")
output = click.option(
    "--output", "-o", type=click.Choice(["text", "json"]), default="text", help="The format of the report."
)


def kubeconfig(help: str) -> Callable[[Callback], Callback]:
    return click.option("--kubeconfig", envvar=["DEVLET_KUBECONFIG", "KUBECONFIG"], metavar="FILE", help=help)


def config_source(*, driver: bool = True, foreign: bool = True) -> Callable[[Callback], Callback]:
    """Add the parameters that say where the config comes from, and pass them to the command as one `source`.

    `driver` adds the argument that names a driver's class. `foreign` adds the flags of other plugins.
    """

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def with_source(*arguments: Any, config: Path | None, driver: str | None = None, **values: Any) -> None:
            source = Source(driver, config, values.pop("devices", ()), values.pop("domain", None))
            command(*arguments, source=source, **values)

        if foreign:
            click.option(
                "--domain", envvar="DEVLET_DOMAIN", metavar="DOMAIN", help="generic-device-plugin's resource domain."
            )(with_source)
            click.option(
                "--device", "devices", multiple=True, metavar="YAML", help="A device as generic-device-plugin takes it."
            )(with_source)
        click.option(
            "--config", envvar="DEVLET_CONFIG", type=click.Path(path_type=Path), metavar="FILE", help="A config file."
        )(with_source)
        if driver:
            click.argument("driver", required=False, metavar="[FILE.py:Class | module:Class]")(with_source)
        return with_source

    return decorate


def checked_node_name(given: str | None) -> str:
    name = given or socket.gethostname().lower()
    if not is_dns_subdomain(name):
        raise ConfigError(f"{name!r:.80} cannot be a node's name; pass --node-name as 'kubectl get nodes' shows it")
    return name


def first_kubeconfig(given: str | None) -> str | None:
    """$KUBECONFIG may list several files. Return the first that exists."""
    if not given:
        return None
    for path in given.split(os.pathsep):
        if os.path.isfile(path):
            return path
    raise ConfigError(f"{given}: no such file; correct --kubeconfig or $KUBECONFIG")
