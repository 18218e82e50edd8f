"""The top of the `devlet` command line: the list of subcommands, `--version` and shell completion.

A subcommand's module is imported only when that subcommand is asked for. The agent (`devlet run`) stays in memory on
every node, so it must not load the code of the other subcommands. Built-in drivers can add subcommands of their own.
"""

import importlib
import os
from pathlib import Path
from typing import Any

import click

from devlet.drivers import optional_modules
from devlet.model.errors import Failure

# For each subcommand, the module of this package that defines it under the same name. `--help` keeps this order.
_MODULES = {
    "demo": "app",
    "new": "new",
    "run": "run",
    "devices": "devices",
    "convert": "convert",
    "manifests": "manifests",
    "status": "status",
    "clear": "status",
    "cordon": "cordon",
    "uncordon": "cordon",
    "drain": "cluster",
    "doctor": "doctor",
    "schema": "convert",
    "check": "check",
}

# For each shell: the file for the completion script, the start-up file, and the line there that loads the script.
_COMPLETION_FILES = {
    "bash": (".bash_completions/devlet.sh", ".bashrc", "source '{script}'"),
    "zsh": (".zfunc/_devlet", ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit"),
    "fish": (".config/fish/completions/devlet.fish", None, ""),
}


class _WholeWordFormatter(click.HelpFormatter):
    """Click wraps text at hyphens, which would split `--root-dir`. This hides them from it until the text is done."""

    _NO_BREAK = "\N{NON-BREAKING HYPHEN}"

    def write_text(self, text: str) -> None:
        super().write_text(text.replace("-", self._NO_BREAK))

    def write_dl(self, rows: Any, col_max: int = 30, col_spacing: int = 2) -> None:
        super().write_dl([(term, text.replace("-", self._NO_BREAK)) for term, text in rows], col_max, col_spacing)

    def getvalue(self) -> str:
        return super().getvalue().replace(self._NO_BREAK, "-")


class _Context(click.Context):
    formatter_class = _WholeWordFormatter


def _driver_commands() -> dict[str, click.Command]:
    from devlet.cli.status import sent_to_agent

    return {each.name: sent_to_agent(each) for module in optional_modules("commands") for each in module.COMMANDS}


class _LazyGroup(click.Group):
    context_class = _Context

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES, *_driver_commands()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None
        if cmd_name in _MODULES:
            command = getattr(importlib.import_module(f"devlet.cli.{_MODULES[cmd_name]}"), cmd_name)
        else:
            command = _driver_commands().get(cmd_name)
        if command is None:
            # Click suggests the nearest name, but only among the commands that the group holds.
            self.commands = {name: click.Command(name) for name in self.list_commands(ctx)}
            return None
        command.context_class = _Context
        # Without a short help of its own, a command's summary is cut off with "..." in the list of commands.
        command.short_help = (command.help or "").partition("\n\n")[0]
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # Click would exit with 1, which means a finding or a failure here


def _install_completion(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if not asked or context.resilient_parsing:
        return
    from click.shell_completion import get_completion_class

    shell = Path(os.environ.get("SHELL", "")).name
    completion = get_completion_class(shell)
    if completion is None or shell not in _COMPLETION_FILES:
        raise click.UsageError(f"there is no completion for the shell {shell!r}; set $SHELL to bash, zsh or fish")
    script_name, start_up_name, line = _COMPLETION_FILES[shell]
    script = Path.home() / script_name
    try:
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(completion(context.command, {}, "devlet", "_DEVLET_COMPLETE").source())
        if start_up_name:
            with open(Path.home() / start_up_name, "a+b") as start_up:
                start_up.seek(0)
                if (loader := os.fsencode(line.format(script=script))) not in start_up.read():
                    start_up.write(b"\n" + loader + b"\n")
    except OSError as error:
        raise Failure(f"cannot write {error.filename} ({error.strerror}); correct that, and try again") from None
    print(f"wrote {script}; completion works in the next {shell} that you start")
    context.exit()


@click.group(cls=_LazyGroup, name="devlet", context_settings={"show_default": True})
@click.version_option(package_name="devlet", message="devlet %(version)s", help="Show the version and exit.")
@click.option(
    "--install-completion",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_install_completion,
    help="Set up tab completion for your shell: bash, zsh or fish.",
)
def app() -> None:
    """Make any hardware schedulable on Kubernetes."""


@click.command()
def demo() -> None:
    """Show the life cycle of a device on a simulated node.

    The demo needs no root and no cluster.

    Example: devlet demo
    """
    from devlet.cli.demo import demo

    demo()
