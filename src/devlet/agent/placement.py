"""Decides which of the config's drivers run on this node, and through which APIs.

One config serves a whole cluster. Each entry of its `drivers` list may have a `when` that limits it to nodes with
certain names or labels. Several entries may share a name, and a node then runs the first that fits. The API server is
asked for the node's labels, and their changes, only if an entry needs them.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from fnmatch import fnmatchcase

from devlet.config.entry import ApiChoice, Entry
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, ApiError
from devlet.kube.objects import DriverKube
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.errors import ConfigError
from devlet.platform.tasks import Backoff

log = logging.getLogger(__name__)


def _place(entry: Entry) -> str:
    return f"{entry.place}: " if entry.place else ""


def apis_for(entry: Entry, override: ApiChoice | None) -> tuple[Api, ...]:
    """The APIs to serve the entry through. `override` is the --api flag, which wins over the config."""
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
    """The error for an extended resource that `entry` gives to DRA, in a domain that `server` has as a device plugin.

    Which API met a pod's request would depend on the Kubernetes release, and on whether the agent was up.
    """
    return ConfigError(
        f"{_place(entry)}extendedResources gives {name} to DRA, but {server.name} serves {server.domain} through the "
        "Device Plugin API; set 'api: dra' there, or choose a name in another domain"
    )


def fits_name(entry: Entry, node: str) -> bool:
    return not entry.when.names or any(fnmatchcase(node, pattern) for pattern in entry.when.names)


def choose(entries: Sequence[Entry], node: str, labels: Mapping[str, str]) -> list[Entry]:
    """For each driver name, the first entry whose `when` fits the node."""
    chosen: dict[str, Entry] = {}
    for entry in entries:
        if fits_name(entry, node) and entry.when.labels.items() <= labels.items():
            chosen.setdefault(entry.name, entry)
    return list(chosen.values())


def first_to_need_labels(entries: Sequence[Entry], node: str) -> Entry | None:
    return next((entry for entry in entries if entry.when.labels and fits_name(entry, node)), None)


async def watch_labels(access: Access) -> AsyncIterator[Mapping[str, str]]:
    """The node's labels, at once and after each change of the Node."""
    async for nodes in DriverKube(access, "devlet").watch("v1", "Node", fields=f"metadata.name={access.node_name}"):
        for node in nodes:  # A Node that has been deleted changes nothing, as the kubelet may register it again.
            yield node["metadata"].get("labels") or {}


async def entries_for_node(entries: Sequence[Entry], access: Access) -> list[Entry]:
    """Like `choose`, for the agent's own node. If its labels matter, this waits until the API server gives them."""
    asking = first_to_need_labels(entries, access.node_name)
    if asking and not access.has_credentials:
        raise ConfigError(f"{_place(asking)}'when.labels' needs the node's labels, and {NO_CREDENTIALS}")
    return choose(entries, access.node_name, await _node_labels(access) if asking else {})


async def _node_labels(access: Access) -> Mapping[str, str]:
    backoff, reported = Backoff(0.1, SLOWEST_RETRY_SECONDS), None
    while True:
        try:
            return (await access.node())["metadata"].get("labels") or {}
        except ApiError as error:
            if str(error) != reported:
                reported = str(error)
                log.warning("waiting for the node's labels: %s", error)
        await asyncio.sleep(backoff.next())
