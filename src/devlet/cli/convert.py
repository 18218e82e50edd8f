"""`devlet convert`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from devlet.cli import flags
from devlet.config import Entry
from devlet.config.source import Source
from devlet.model.device import Device
from devlet.model.errors import ConfigError, Failure


@click.command()
@flags.config_source(driver=False)
@flags.host_root
def convert(source: Source, host_root: Path) -> None:
    """Print another plugin's config in devlet's own format.

    Example: devlet convert --config config.yaml > devlet.yaml
    """
    from devlet.agent.binding import make_driver
    from devlet.agent.host import NodeHost
    from devlet.config import conversion
    from devlet.platform.root import HostRoot

    def discover(entry: Entry) -> list[Device]:
        driver: Any = make_driver(entry, NodeHost("", HostRoot(host_root.resolve()), ""))
        try:
            return [found for found in driver.discover() if isinstance(found, Device)]
        except OSError as error:
            raise Failure(f"cannot search this machine: {error}") from None

    if source.is_empty:
        raise ConfigError("say what to convert with --config FILE, or with generic-device-plugin's --device")
    entries = source.load()
    text = conversion.convert(entries, discover)
    for warning in (warning for entry in entries for warning in entry.warnings):
        print(f"devlet: warning: {warning}", file=sys.stderr)
    print(text, end="")


@click.command()
def schema() -> None:
    """Print the JSON Schema of the config file, for editors.

    Example: devlet schema > devlet.schema.json
    """
    from devlet.config.json_schema import config_schema

    print(json.dumps(config_schema(), indent=2))
