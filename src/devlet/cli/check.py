"""`devlet check`: reads the options, runs `devlet.checker`, and prints its report.

Only the cluster is simulated. The plugin runs on this machine's real devices, so the command refuses to run on a node
unless it is told to. The checker is imported only when the command runs, so that `devlet --help` stays fast.
"""

import asyncio
import contextlib
import json
import logging
import signal
import sys
from pathlib import Path
from typing import Any

import click

from devlet.model.errors import ConfigError

_WARNING = "devlet: the plugin's code and hooks run for real, on this machine's devices; only the cluster is simulated"


class CheckCommand(click.Command):
    """Keeps what follows `--` apart. Click drops the `--`, and only that tells a command from the name of a driver."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


def _parameters(text: str | None) -> Any:
    if text is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ConfigError(f"--parameters {text!r:.80} is not a JSON object; write it like '{{\"sides\": 12}}'")


def _variables(pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if not pair.find("=") > 0:
            raise ConfigError(f"--env {pair!r:.80} is not NAME=VALUE; write it like LOG_LEVEL=debug")
    return dict(pair.partition("=")[::2] for pair in pairs)


def _refuse_on_a_node() -> None:
    """The plugin gets an empty ledger and a simulated kubelet, so it could take a device that a real pod is using."""
    from devlet.agent.options import DEVICE_PLUGIN_DIR
    from devlet.plugins.deviceplugin.endpoint import KUBELET_SOCKET

    # On most nodes only root can look inside this folder. So a folder that cannot be read also means a kubelet.
    socket = Path(DEVICE_PLUGIN_DIR, KUBELET_SOCKET)
    with contextlib.suppress(PermissionError):
        if not socket.is_socket():
            return
    raise ConfigError(
        f"this machine has a kubelet ({socket}), and the plugin's hooks could reset a device that a pod is using; "
        "check on another machine, or drain this one and pass --on-node"
    )


@click.command(cls=CheckCommand)
@click.argument("driver", required=False, metavar="[FILE.py:Class | module:Class | -- COMMAND...]")
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="A config file.")
@click.option("--rule", multiple=True, metavar="NAME", help="Try only this rule. You can repeat this option.")
@click.option("--skip", multiple=True, metavar="NAME", help="Leave out this rule. You can repeat this option.")
@click.option("--kubernetes", default="1.34.3", metavar="RELEASE", help="The release to simulate: 1.31 to 1.37.")
@click.option("--parameters", metavar="JSON", help="The opaque parameters of each claim.")
@click.option(
    "--env", multiple=True, metavar="NAME=VALUE", help="Set a variable for the plugin. You can repeat this option."
)
@click.option("--timeout", type=float, default=45, metavar="SECONDS", help="The time limit for each call and wait.")
@click.option("--on-node", is_flag=True, help="Run even though this machine has a kubelet.")
@click.option(
    "--output", "-o", type=click.Choice(["text", "json", "junit"]), default="text", help="The format of the report."
)
def check(
    driver: str | None,
    config: Path | None,
    rule: tuple[str, ...],
    skip: tuple[str, ...],
    kubernetes: str,
    parameters: str | None,
    env: tuple[str, ...],
    timeout: float,
    on_node: bool,
    output: str,
) -> None:
    """Test a plugin against a simulated kubelet and API server.

    The plugin may be written in any language. The report says whether it would work with a real kubelet.

    Example: devlet check -- ./my-plugin --verbose
    """
    from devlet.checker import rules, session
    from devlet.checker.node import Settings
    from devlet.checker.verdicts import Verdict, as_json, as_junit, as_text, summary
    from devlet.sim.release import Release

    command = click.get_current_context().meta["command"]
    if sum(map(bool, (driver, config, command))) != 1:
        raise ConfigError("say what to check with one of FILE.py:Class, module:Class, --config FILE and -- COMMAND")
    if not 0 < timeout <= 3600:
        raise ConfigError(f"--timeout {timeout:g} cannot be used; give more than 0 and at most 3600 seconds")
    release = f"{kubernetes}.1" if kubernetes.count(".") == 1 else kubernetes
    try:
        Release.parse(release)
    except ValueError:
        raise ConfigError(
            f"--kubernetes {kubernetes!r:.80} cannot be simulated; give 1.31 to 1.37, as in 1.34.3"
        ) from None
    settings = Settings(
        command=command,
        driver=driver,
        config=str(config) if config else None,
        release=release,
        parameters=_parameters(parameters),
        env=_variables(env),
        timeout=timeout,
    )
    chosen = rules.choose(rule, skip)
    if not on_node:
        _refuse_on_a_node()

    def show(verdict: Verdict) -> None:
        if output == "text":
            print(as_text(verdict), flush=True)

    async def run() -> list[Verdict]:
        task = asyncio.create_task(session.check(settings, chosen, show))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    print(_WARNING, file=sys.stderr, flush=True)
    logging.disable()  # The libraries would log a traceback for each malformed message from the plugin.
    try:
        verdicts = asyncio.run(run())
    except asyncio.CancelledError:
        sys.exit(130)
    finally:
        logging.disable(logging.NOTSET)
    if output == "text":
        print(summary(verdicts))
    else:
        print(as_json(verdicts, release) if output == "json" else as_junit(verdicts))
    if any(verdict.outcome == "failed" for verdict in verdicts):
        sys.exit(1)
