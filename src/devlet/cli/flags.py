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
from devlet.drivers import optional_modules
from devlet.model.errors import ConfigError
from devlet.model.extensions import Flag
from devlet.model.names import is_dns_subdomain

Callback = Callable[..., None]
APIS = click.Choice(["device-plugin", "dra", "both"])
# The start of the Python name of each option that belongs to another plugin.
_FOREIGN = "foreign_"
# Another plugin's arguments may have these options of `devlet run`. The other commands take the same arguments.
_AGENT_OPTIONS = ("--listen", "--log-level", "--plugin-directory")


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
no_host_shell = click.option(
    "--no-host-shell",
    envvar="DEVLET_NO_HOST_SHELL",
    is_flag=True,
    help="The host has no /bin/sh. A container then waits for a driver's attach only while the agent runs.",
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


def foreign_flags() -> list[Flag]:
    """Return the flags of the other plugins whose config devlet reads. This imports each driver's `formats.py`."""
    return [flag for module in optional_modules("formats") for flag in module.FLAGS]


def foreign_option(flag: Flag) -> Callable[[Callback], Callback]:
    """Make the option for such a flag. It can decorate a function, or a finished command."""
    name = _FOREIGN + flag.name.removeprefix("--").replace("-", "_")
    return click.option(flag.name, name, multiple=True, metavar=flag.metavar, help=flag.help)


def _ignore(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None and not context.resilient_parsing:
        click.echo(f"devlet: {option.opts[0]} has no effect here, but 'devlet run' takes it", err=True)


def config_source(*, driver: bool = True, foreign: bool = True) -> Callable[[Callback], Callback]:
    """Add the parameters that say where the config comes from, and pass them to the command as one `source`.

    `driver` adds the argument that names a driver's class. `foreign` adds the flags of other plugins.
    """

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def with_source(*arguments: Any, config: Path | None, driver: str | None = None, **values: Any) -> None:
            parameters = click.get_current_context().command.params
            names = {each.opts[0]: each.name for each in parameters if each.name and each.name.startswith(_FOREIGN)}
            given = {flag: value for flag, name in names.items() if (value := values.pop(name))}
            command(*arguments, source=Source(driver, config, given), **values)

        # Click shows the parameters in the reverse of the order in which they are added.
        for flag in reversed(foreign_flags() if foreign else []):
            foreign_option(flag)(with_source)
        own = {name for parameter in getattr(command, "__click_params__", ()) for name in parameter.opts}
        for name in (name for name in _AGENT_OPTIONS if foreign and name not in own):
            click.option(name, hidden=True, expose_value=False, callback=_ignore)(with_source)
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


def existing_kubeconfigs(given: str | None) -> str | None:
    """$KUBECONFIG may list several files. Like kubectl, leave out those that do not exist."""
    if not given:
        return None
    if found := list(filter(os.path.isfile, given.split(os.pathsep))):
        return os.pathsep.join(found)
    raise ConfigError(f"{given}: no such file; correct --kubeconfig or $KUBECONFIG")
