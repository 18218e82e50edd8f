"""The commands together."""

from typing import Annotated

import typer

from devlet.cli.check import CheckCommand, check
from devlet.cli.convert import convert
from devlet.cli.devices import devices
from devlet.cli.doctor import doctor
from devlet.cli.manifests import manifests
from devlet.cli.mock import mock
from devlet.cli.new import new
from devlet.cli.run import run
from devlet.cli.schema import schema
from devlet.cli.status import clear, status

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"devlet {version('devlet')}")
        raise typer.Exit


@app.callback()
def devlet(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Make any hardware schedulable on Kubernetes."""


@app.command()
def demo() -> None:
    """Show the whole life cycle on a simulated node. It needs no root and no cluster.

    Example: devlet demo
    """
    from devlet.cli.demo import demo

    demo()


for command in (new, run, devices, convert, manifests, status, clear, mock, doctor, schema):
    app.command()(command)
app.command(cls=CheckCommand)(check)
