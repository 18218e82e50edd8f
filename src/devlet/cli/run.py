"""`devlet run`: starts the agent, which serves this node's devices to the kubelet until it gets a signal.

With `--program` it starts one of a driver's helper programs, such as a controller, in place of the agent. Whatever
this module imports stays in memory on every node, so it imports nothing that only other subcommands need.
"""

import asyncio
import gc
import os
from collections.abc import Mapping
from typing import Any

import click
from click.core import ParameterSource

from devlet.agent.options import Options
from devlet.cli import flags
from devlet.config.source import Source
from devlet.model.errors import ConfigError
from devlet.model.names import LABEL_LIMIT, is_dns_label, is_dns_subdomain
from devlet.platform.memory import limit_malloc

# Other device plugins use these words for a log level, and their DaemonSets must run unchanged.
_LEVEL_ALIASES = {"all": "debug", "warn": "warning", "none": "critical"}


def _listen_address(given: str | None, flag: str) -> tuple[str, int] | None:
    if not given:
        return None
    host, colon, port = given.rpartition(":")
    if not (colon and port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise ConfigError(f"{flag} {given!r:.80} is not HOST:PORT; write it like 127.0.0.1:8080, or :8080 for all")
    return host.strip("[]"), int(port)


def _report_destination(given: str) -> tuple[str, str]:
    namespace, _, name = given.partition("/")
    if not (is_dns_label(namespace) and is_dns_subdomain(name, LABEL_LIMIT)):
        raise click.BadParameter("write it like devlet-system/devlet")
    return namespace, name


def _from_old_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    """Read the variables of the plugin that devlet replaces. An option or a variable of devlet's own wins over them."""
    context, values = click.get_current_context(), {}
    for option in context.command.params:
        variable = next(filter(None, map(variables.get, option.opts)), "")
        is_unset = option.name and context.get_parameter_source(option.name) is ParameterSource.DEFAULT
        if is_unset and (text := os.environ.get(variable)):
            try:
                values[str(option.name)] = option.type_cast_value(context, text)
            except click.BadParameter as error:
                raise ConfigError(f"${variable}: {error.message:.200}") from None
    return values


class _RunCommand(click.Command):
    """Adds the flags of other plugins only if the arguments have an option that is not devlet's own, such as --help.

    An agent with devlet's own config therefore never imports the code that knows other plugins.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name for parameter in self.params for name in parameter.opts}
        completing = ctx.resilient_parsing
        if completing or any(word.startswith("-") and word.partition("=")[0] not in known for word in args):
            for flag in flags.foreign_flags():
                if flag.name not in known:
                    flags.foreign_option(flag)(self)
        return super().parse_args(ctx, args)


@click.command(cls=_RunCommand)
@flags.config_source(foreign=False)
@flags.api
@flags.node_name
@click.option(
    "--installation",
    envvar="DEVLET_INSTALLATION",
    metavar="NAME",
    help="Take drivers over from a running agent that has this name too, and keep the last good config under it.",
)
@click.option(
    "--revision",
    envvar="DEVLET_REVISION",
    default="",
    metavar="NAME",
    help="Each revision of an installation has its own last good config.",
)
@flags.kubeconfig("The credentials for the API server. The default is the pod's own token.")
@flags.kubelet_dir
@flags.device_plugin_dir
@flags.cdi_dir
@click.option(
    "--device-plugin-cdi",
    envvar="DEVLET_DEVICE_PLUGIN_CDI",
    is_flag=True,
    help="Give the Device Plugin API's device nodes through CDI, as privileged containers need on CRI-O.",
)
@flags.nri_socket
@flags.no_host_shell
@flags.host_root
@click.option("--listen", envvar="DEVLET_LISTEN", metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics.")
@click.option("--listen-grpc", envvar="DEVLET_LISTEN_GRPC", metavar="HOST:PORT", help="Serve gRPC health checks.")
@click.option(
    "--report-to",
    envvar="DEVLET_REPORT_TO",
    type=_report_destination,
    metavar="NAMESPACE/NAME",
    help="Report to 'devlet status --cluster' through a Lease in NAMESPACE, as the installation NAME.",
)
@click.option("--pod-name", envvar="DEVLET_POD_NAME", hidden=True)
@click.option(
    "--program", envvar="DEVLET_PROGRAM", metavar="NAME", help="Run this program of the driver in place of the agent."
)
@click.option(
    "--log-level",
    envvar="DEVLET_LOG_LEVEL",
    type=click.Choice(["debug", "info", "warning", "error", *_LEVEL_ALIASES]),
    default="info",
    metavar="LEVEL",
    help="Log only messages of this level and above: debug, info, warning or error.",
)
@click.option(
    "--log-format",
    envvar="DEVLET_LOG_FORMAT",
    type=click.Choice(["text", "json"]),
    default="text",
    help="The format of log lines.",
)
def run(
    source: Source,
    node_name: str | None,
    kubeconfig: str | None,
    listen: str | None,
    listen_grpc: str | None,
    program: str | None,
    log_level: str,
    log_format: str,
    **other_options: Any,
) -> None:
    """Serve devices to this node's kubelet.

    Give either a config file or a driver's class. Most options can also be set in the environment: --cdi-dir as
    DEVLET_CDI_DIR, and so on.

    Example: devlet run --config devlet.yaml
    """
    limit_malloc()
    gc.disable()  # Importing makes many objects and little garbage.
    from devlet.agent.agent import Agent, run_until_signalled
    from devlet.agent.last_good import LastGoodConfig
    from devlet.agent.monitoring import logs

    # The modules stay for good. Without this, each full garbage collection would walk them and delay a kubelet's call.
    gc.freeze()
    gc.enable()
    logs.configure(_LEVEL_ALIASES.get(log_level, log_level), as_json=log_format == "json")
    try:
        entries = source.load()
    except ConfigError as error:
        place = (other_options[key] for key in ("host_root", "kubelet_dir", "installation", "revision"))
        entries = LastGoodConfig(*place).in_place_of(source, error)
    old = _from_old_variables(entries[0].option_variables)
    if level := old.pop("log_level", None):
        logs.configure(_LEVEL_ALIASES.get(level, level), as_json=log_format == "json")
    old_listen = _listen_address(old.pop("listen", None), "$LISTEN")
    options = Options(
        node_name=flags.checked_node_name(node_name),
        kubeconfig=flags.existing_kubeconfigs(kubeconfig),
        listen=_listen_address(listen, "--listen") or old_listen,
        listen_grpc=_listen_address(listen_grpc, "--listen-grpc"),
        # The variable is removed, so that a driver's programs do not take it for their own.
        notify_socket=os.environ.pop("NOTIFY_SOCKET", None),
        **(other_options | old),
    )
    if program is None:
        asyncio.run(run_until_signalled(Agent(entries, options, source).run))
        return
    from devlet.agent.programs import Programs

    if options.listen_grpc:
        raise ConfigError("a program serves no gRPC probes; use --listen in place of --listen-grpc")
    asyncio.run(run_until_signalled(Programs(program, entries, options).run))
