"""Shows which devices a driver would offer on this machine, for `devlet devices` and `devlet doctor`.

A dry run calls the driver's `start`, `discover` and `stop` hooks, and applies the same checks to the devices as the
agent does. It opens no socket and writes none of the agent's files, so it can run beside an agent. Its result is what
`devlet devices` prints as JSON, so the field names are public.
"""

import asyncio
import contextlib
import functools
import logging
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from devlet.agent.host import NodeHost
from devlet.agent.per_driver.disk_guard import DiskGuard
from devlet.agent.per_driver.instance import make_driver
from devlet.config.entry import Entry
from devlet.core.device_nodes import NodeTest, is_device_node
from devlet.core.hooks import Hooks
from devlet.core.inventory import discover
from devlet.core.snapshot import Snapshot, closed_devices, on_offer
from devlet.hardware.devices import console_nodes
from devlet.kube.access import Access
from devlet.kube.attachments import Attachments
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.device import Device, Version
from devlet.model.edits import path_inside
from devlet.model.errors import explain
from devlet.model.kubevirt import permitted_host_devices

log = logging.getLogger(__name__)

_HOOK_SECONDS = 30
_PATHS_SHOWN = 4


class DryHost(NodeHost):
    """A `self.host` that does not create the driver's data folder."""

    @property
    def directory(self) -> str:
        return self._directory


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _node_files(device: Device, host: NodeHost) -> Iterator[tuple[str, str, int, int | None]]:
    """The host path, container path, mode and host's group of each node that a container gets, also in a folder.

    A node whose mode devlet sets does not keep the host's group.
    """
    for node in device.edits.device_nodes:
        with contextlib.suppress(OSError):
            if node.major is None:
                target = host.resolve(node.host_path)
                top = host.path(target)
                for file in sorted(top.rglob("*")) if top.is_dir() else [top]:
                    status, below = file.lstat(), str(file).removeprefix(str(top))
                    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                        mode, gid = (status.st_mode, status.st_gid) if node.mode is None else (node.mode, None)
                        yield target + below, path_inside(node) + below, mode, gid


def _notes(device: Device, host: NodeHost, consoles: Collection[str], device_plugin: bool) -> Iterator[str]:
    """Warn of the kernel's console, and of device nodes that a non-root container could not open.

    With the Device Plugin API, the runtime copies a node's owner and mode from the host. With DRA, the container's
    user owns the node.
    """
    closed: dict[int | None, list[str]] = {}
    for path, inside, mode, gid in _node_files(device, host):
        if path in consoles:
            yield f"{path} is the kernel's console; a pod could read or disturb logins on it"
        if device_plugin and not mode & stat.S_IWOTH:
            closed.setdefault(gid if mode & stat.S_IWGRP else None, []).append(inside)
    for gid, paths in closed.items():
        group = "" if gid is None else f", or give the pod supplementalGroups: [{gid}]"
        more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
        yield (
            f"with the Device Plugin API, a non-root container cannot use {', '.join(paths[:_PATHS_SHOWN])}{more}; "
            f'set mode: "0666" on the rule or the DeviceNode{group}'
        )


def _describe(device: Device, host: NodeHost, consoles: Collection[str], device_plugin: bool) -> dict[str, Any]:
    edits = device.edits
    return {
        "id": device.id,
        "resource": device.resource,
        "shares": device.shares,
        "fault": device.fault,
        "numaNode": device.numa_node,
        "attributes": {name: str(v) if isinstance(v, Version) else v for name, v in device.attributes.items()},
        "capacity": {name: str(amount) for name, amount in device.capacity.items()},
        "env": dict(edits.env),
        "deviceNodes": [
            {
                "hostPath": node.host_path,
                "containerPath": path_inside(node),
                "permissions": node.permissions,
                "mode": None if node.mode is None else f"{node.mode:04o}",
            }
            for node in edits.device_nodes
        ],
        "mounts": [
            {"hostPath": mount.host_path, "containerPath": path_inside(mount), "readOnly": mount.read_only}
            for mount in edits.mounts
        ],
        "cdiDevices": list(edits.cdi_devices),
        "notes": list(_notes(device, host, consoles, device_plugin)),
    }


def _node_test(host: NodeHost) -> NodeTest:
    """In a copy of a host's files, a blank file in /dev counts as a device node, because only root can make a real one.

    A running host has /dev or /sys mounted, so its dry run accepts just what the agent would.
    """
    dev = host.path("/dev")
    if os.path.ismount(dev) or os.path.ismount(host.path("/sys")):
        return is_device_node
    warn_once = functools.cache(log.warning)

    def is_node(path: Path, status: os.stat_result) -> bool:
        if stat.S_ISREG(status.st_mode) and status.st_size <= len("\n") and path.is_relative_to(dev):
            warn_once("blank files in this copy of /dev are shown as device nodes; an agent would not offer them")
            return True
        return is_device_node(path, status)

    return is_node


async def _run_hooks(entry: Entry, host: NodeHost) -> Snapshot:
    driver, hooks = make_driver(entry, host), Hooks()
    await asyncio.wait_for(hooks.call(driver.start), _HOOK_SECONDS)
    access = Access(None, host.name)
    guard = DiskGuard(host, Attachments(access, lambda: None) if access.has_credentials else None)
    try:
        snapshot = await asyncio.wait_for(discover(driver, hooks, guard=guard, is_node=_node_test(host)), _HOOK_SECONDS)
        if not access.has_credentials and not guard.devices.isdisjoint(snapshot.devices):
            log.warning("the agent also withholds disks that Kubernetes has attached; only its pod can check that")
        return snapshot
    finally:
        await guard.close()
        await access.aclose()
        await asyncio.wait_for(hooks.call(driver.stop), _HOOK_SECONDS)


async def dry_run(entry: Entry, host: NodeHost) -> dict[str, Any]:
    """A hook's failure is not raised. It is returned in the `error` field."""
    logged, snapshot, error = _WarningCollector(), Snapshot(), None
    logging.getLogger().addHandler(logged)
    try:
        snapshot = await _run_hooks(entry, host)
    except TimeoutError as timeout:
        error = str(timeout) or f"a hook did not finish within {_HOOK_SECONDS} s"
    except Exception as failure:
        error = explain(failure)
    finally:
        logging.getLogger().removeHandler(logged)
    allowed = entry.allowed_namespaces
    resources = {*snapshot.fixed_resources, *(device.resource for device in snapshot.devices.values())}
    unmatched = [] if error else allowed.keys_matching_none_of(resources)
    mistyped = [f"allowedNamespaces names {key!r}, which matches no resource on this node" for key in unmatched]
    snapshot = on_offer(snapshot, allowed, closed_devices(snapshot, allowed))
    counts = dict.fromkeys(snapshot.fixed_resources, 0)
    for device in snapshot.devices.values():
        counts[device.resource] = counts.get(device.resource, 0) + (0 if device.fault else device.shares)
    consoles, device_plugin = console_nodes(host), DEVICE_PLUGIN in entry.traits.apis_for(entry.api)
    by_limit = snapshot.devices.values() if device_plugin else ()
    return {
        "name": entry.name,
        "domain": entry.domain,
        "error": error,
        "prepares": error is None and "prepare" in entry.traits.hooks,
        "resources": counts,
        "devices": [_describe(device, host, consoles, device_plugin) for device in snapshot.devices.values()],
        "permittedHostDevices": permitted_host_devices(entry.driver, entry.domain, by_limit),
        "skipped": [asdict(skipped) for skipped in snapshot.skipped],
        "warnings": [*entry.warnings, *logged.messages, *snapshot.warnings, *mistyped],
    }
