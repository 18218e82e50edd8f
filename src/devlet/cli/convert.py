"""`devlet convert` and `devlet schema`: the subcommands that help with writing a config file.

`convert` leaves the translation to the built-in driver that read the other plugin's config. It then loads the result,
so it never prints a config that `devlet run` would refuse. It also runs both configs on this machine, and warns of
each resource that has fewer devices. Both commands write only their result to standard output.
"""

import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from devlet.agent.dryrun import DryHost, dry_run
from devlet.cli import flags
from devlet.config.document import parse_document
from devlet.config.entry import Entry
from devlet.config.json_schema import config_schema
from devlet.config.loading import load_document
from devlet.config.source import Source
from devlet.drivers import optional_modules
from devlet.model.errors import ConfigError, Failure
from devlet.model.names import printable
from devlet.model.schema import suggestion
from devlet.platform.root import HostRoot


def _counts(entries: Sequence[Entry], host: DryHost) -> dict[str, int]:
    reports = [asyncio.run(dry_run(entry, host)) for entry in entries]
    return {name: count for report in reports for name, count in report["resources"].items()}


def _shortfalls(old: Sequence[Entry], new: Sequence[Entry], host: DryHost) -> list[str]:
    after = _counts(new, host)
    return [
        f"on this machine, {name} goes from {count} to {after.get(name, 0)}; 'devlet devices' on the result says why"
        for name, count in _counts(old, host).items()
        if after.get(name, 0) < count
    ]


@click.command()
@flags.config_source(driver=False)
@flags.host_root
def convert(source: Source, host_root: Path) -> None:
    """Print another plugin's config in devlet's own format.

    The file can be the config itself, the plugin's DaemonSet and ConfigMap, or the values of its Helm chart.

    Example: devlet convert --config config.yaml > devlet.yaml
    """
    if source.is_empty:
        raise ConfigError("say what to convert with --config FILE, or with the other plugin's flags")
    entries, host = source.load(), DryHost("node", HostRoot(host_root.resolve()), "/")
    try:
        result = next(filter(None, (module.convert(entries, host) for module in optional_modules("formats"))), None)
    except OSError as error:
        raise Failure(f"cannot search this machine: {error}") from None
    if result is None:
        raise ConfigError(f"{entries[0].place}: this is devlet's own format already; use it as it is")
    try:
        converted = load_document(parse_document(Path("result"), result.text.encode()))
    except ConfigError as error:
        raise Failure(f"the result would not load: {str(error).partition(': ')[2]}") from None
    shortfalls = _shortfalls(entries, converted, host)
    for warning in (*(warning for entry in entries for warning in entry.warnings), *result.losses, *shortfalls):
        print(f"devlet: warning: {printable(warning)}", file=sys.stderr)
    click.echo(result.text.encode(), nl=False)  # Bytes, so that the file is UTF-8 in any locale.


@click.command()
@click.argument("name", required=False)
def schema(name: str | None) -> None:
    """Print the JSON Schema of the config file, for editors.

    With the NAME of a driver's type, print the schema of what that driver's programs read and print.

    Example: devlet schema > devlet.schema.json
    """
    others = {key: make for module in optional_modules("schemas") for key, make in module.SCHEMAS.items()}
    if name is not None and name not in others:
        raise click.BadParameter(f"there is no schema {name!r:.80}; {suggestion(name, others)}", param_hint="NAME")
    print(json.dumps(config_schema() if name is None else others[name](), indent=2))
