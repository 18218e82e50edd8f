"""`devlet convert`."""

import sys
from pathlib import Path
from typing import Any

from devlet.cli import flags
from devlet.config import Entry
from devlet.model.device import Device
from devlet.model.errors import ConfigError, Failure


def convert(
    config: flags.Config = None,
    devices: flags.Devices = None,
    domain: flags.Domain = None,
    host_root: flags.HostRootDir = Path("/"),
) -> None:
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

    if not (config or devices):
        raise ConfigError("say what to convert with --config FILE, or with generic-device-plugin's --device")
    entries = flags.source(None, config, devices, domain).load()
    text = conversion.convert(entries, discover)
    for warning in (warning for entry in entries for warning in entry.warnings):
        print(f"devlet: warning: {warning}", file=sys.stderr)
    print(text, end="")
