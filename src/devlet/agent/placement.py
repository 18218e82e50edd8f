"""Which entries run on this node, and through which APIs."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from devlet.config.entry import ApiChoice, Entry
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, ApiError
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import ConfigError
from devlet.platform.tasks import Backoff

log = logging.getLogger(__name__)


def _place(entry: Entry) -> str:
    return f"{entry.place}: " if entry.place else ""


def apis_for(entry: Entry, override: ApiChoice | None) -> tuple[Api, ...]:
    choice = override or entry.api
    apis = entry.traits.apis_for(choice)
    if not apis:
        served = " and ".join(entry.traits.apis)
        raise ConfigError(f"{_place(entry)}driver {entry.name} serves only {served}; leave out --api {choice}")
    for name in entry.extended_resources.values():
        if DRA not in apis:
            raise ConfigError(f"{_place(entry)}extendedResources needs DRA; serve {entry.name} with 'api: dra'")
        if DEVICE_PLUGIN in apis and name.partition("/")[0] == entry.domain:
            raise served_twice(entry, name, entry)
    return apis


def served_twice(entry: Entry, name: str, server: Entry) -> ConfigError:
    """Which API met a pod's limit would depend on the release, and on whether the agent was up."""
    return ConfigError(
        f"{_place(entry)}extendedResources gives {name} to DRA, but {server.name} serves {server.domain} through the "
        "Device Plugin API; set 'api: dra' there, or choose a name in another domain"
    )


def fits_name(entry: Entry, node: str) -> bool:
    return not entry.when.names or any(fnmatchcase(node, pattern) for pattern in entry.when.names)


def choose(entries: Sequence[Entry], node: str, labels: Mapping[str, str]) -> list[Entry]:
    """For each name, the first entry that fits."""
    chosen: dict[str, Entry] = {}
    for entry in entries:
        if fits_name(entry, node) and entry.when.labels.items() <= labels.items():
            chosen.setdefault(entry.name, entry)
    return list(chosen.values())


def needs_labels(entries: Sequence[Entry], access: Access) -> bool:
    asking = next((entry for entry in entries if entry.when.labels and fits_name(entry, access.node_name)), None)
    if asking and not access.has_credentials:
        raise ConfigError(f"{_place(asking)}'when.labels' needs the node's labels, and {NO_CREDENTIALS}")
    return asking is not None


async def node_labels(access: Access) -> Mapping[str, str]:
    backoff, reported = Backoff(0.1, SLOWEST_RETRY_SECONDS), None
    while True:
        try:
            return (await access.node())["metadata"].get("labels") or {}
        except ApiError as error:
            if str(error) != reported:
                reported = str(error)
                log.warning("waiting for the node's labels: %s", error)
        await asyncio.sleep(backoff.next())
