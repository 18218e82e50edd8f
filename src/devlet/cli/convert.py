"""`devlet convert` and `devlet schema`: the subcommands that help with writing a config file.

`convert` leaves the translation to the built-in driver that read the other plugin's config. It then loads the result,
so it never prints a config that `devlet run` would refuse. Both commands write only their result to standard output.
"""

import json
import sys
from pathlib import Path

import click

from devlet.agent.host import NodeHost
from devlet.cli import flags
from devlet.config.document import parse_document
from devlet.config.json_schema import config_schema
from devlet.config.loading import load_document
from devlet.config.source import Source
from devlet.drivers import optional_modules
from devlet.model.errors import ConfigError, Failure
from devlet.platform.root import HostRoot


@click.command()
@flags.config_source(driver=False)
@flags.host_root
def convert(source: Source, host_root: Path) -> None:
    """Print another plugin's config in devlet's own format.

    Example: devlet convert --config config.yaml > devlet.yaml
    """
    if source.is_empty:
        raise ConfigError("say what to convert with --config FILE, or with the other plugin's flags")
    entries, host = source.load(), NodeHost("", HostRoot(host_root.resolve()), "")
    try:
        text = next(filter(None, (module.convert(entries, host) for module in optional_modules("formats"))), None)
    except OSError as error:
        raise Failure(f"cannot search this machine: {error}") from None
    if text is None:
        raise ConfigError(f"{entries[0].place}: this is devlet's own format already; use it as it is")
    try:
        load_document(parse_document(Path("result"), text.encode()))
    except ConfigError as error:
        raise Failure(f"the result would not load: {str(error).partition(': ')[2]}") from None
    for warning in (warning for entry in entries for warning in entry.warnings):
        print(f"devlet: warning: {warning}", file=sys.stderr)
    print(text, end="")


@click.command()
def schema() -> None:
    """Print the JSON Schema of the config file, for editors.

    Example: devlet schema > devlet.schema.json
    """
    print(json.dumps(config_schema(), indent=2))
