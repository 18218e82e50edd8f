"""Looks for rivals among the kubelet plugins that are running on this node.

A rival is another plugin that registers the same DRA driver name or the same Device Plugin API resource as one of
devlet's drivers. The kubelet follows whichever plugin spoke last and reports no conflict, so nothing else reveals one.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path

import msgspec

from devlet.agent.options import Options
from devlet.kubelet import methods, sockets
from devlet.kubelet.checkpoints import DEVICE_CHECKPOINT
from devlet.kubelet.client import Client
from devlet.kubelet.proto import deviceplugin_pb2, registration_pb2
from devlet.kubelet.server import RpcError
from devlet.model.doctor import Result, finding, not_checked, ok
from devlet.model.names import short_list
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot
from devlet.plugins.deviceplugin.endpoint import KUBELET_SOCKET, socket_prefix
from devlet.plugins.dra.registration import INSTANCE_LENGTH

_CALL_SECONDS = 3
# The names of the sockets on which devlet serves DRA.
_OUR_ENDPOINT = re.compile(rf".*/(dra-\w{{{INSTANCE_LENGTH}}}|devlet-\w{{8}}-[\w-]+)\.sock")
_RIVAL_FIX = "stop the other plugin on this node, or give this driver another name or domain"

HasResource = Callable[[str, str], Awaitable[bool]]
"""Takes a driver's name and a resource's name, and says whether that driver has the resource.

Plugins may share a domain, so only the same resource makes one a rival.
"""


class _CheckpointData(msgspec.Struct):
    RegisteredDevices: dict[str, list[str] | None] | None = None


class _Checkpoint(msgspec.Struct):
    """The part of the kubelet's device checkpoint that lists each resource's device IDs."""

    Data: _CheckpointData


async def _plugin_info(path: Path) -> registration_pb2.PluginInfo | None:
    with contextlib.suppress(RpcError), Client(path, probing=True) as client:
        return await client.call(methods.GET_INFO, registration_pb2.InfoRequest(), _CALL_SECONDS)
    return None


async def _own_device_ids(path: Path) -> set[str]:
    """Call this only on devlet's sockets. On another plugin's, a second ListAndWatch could steal updates."""
    with contextlib.suppress(RpcError, TimeoutError), Client(path) as client:
        replies = client.stream(methods.LIST_AND_WATCH, deviceplugin_pb2.Empty())
        async with asyncio.timeout(_CALL_SECONDS), contextlib.aclosing(replies):
            return {device.ID for device in (await anext(replies)).devices}
    return set()


async def _rivals_in_registry(
    folder: Path, dra: Collection[str], domains: Mapping[str, str], has_resource: HasResource
) -> list[Result]:
    """Ask each socket in the kubelet's plugins_registry folder which name it registers."""
    names_in(folder)  # raises if the folder is unreadable, which os.walk would hide
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    paths = [path for path in sorted(paths) if path.is_socket() and not path.name.startswith(".")]
    found = []
    for path, info in zip(paths, await asyncio.gather(*map(_plugin_info, paths)), strict=True):
        if info is None or _OUR_ENDPOINT.fullmatch(info.endpoint):
            continue
        domain, _, resource = info.name.partition("/")
        ours = [
            await has_resource(name, resource)
            for name in domains
            if info.type == "DevicePlugin" and domains[name] == domain
        ]
        if any(ours) or (info.type == "DRAPlugin" and info.name in dra):
            found.append(
                finding("rivals", f"another plugin registers {info.name}, through the socket {path.name}", _RIVAL_FIX)
            )
    return found


async def _rival_device_plugins(folder: Path, domains: Mapping[str, str], has_resource: HasResource) -> list[Result]:
    """A device plugin's socket does not say what it serves, so look for foreign IDs in the kubelet's checkpoint."""
    live = [name for name in names_in(folder) if name != KUBELET_SOCKET and sockets.is_listening(folder / name)]
    found = []
    for driver, domain in domains.items():
        others = [name for name in live if not name.startswith(socket_prefix(driver))]
        if not others or not (folder / DEVICE_CHECKPOINT).exists():
            continue
        checkpoint = msgspec.json.decode((folder / DEVICE_CHECKPOINT).read_bytes(), type=_Checkpoint)
        own = set[str]().union(
            *await asyncio.gather(*(_own_device_ids(folder / name) for name in live if name not in others))
        )
        for resource, ids in (checkpoint.Data.RegisteredDevices or {}).items():
            prefix, _, name = resource.partition("/")
            if prefix == domain and ids and own.isdisjoint(ids) and await has_resource(driver, name):
                problem = f"the kubelet has {resource} from another plugin, with the devices {short_list(ids)}"
                found.append(finding("rivals", f"{problem}; the other sockets are {short_list(others)}", _RIVAL_FIX))
    return found


async def check_rivals(
    options: Options, root: HostRoot, dra: Collection[str], domains: Mapping[str, str], has_resource: HasResource
) -> list[Result]:
    """`dra` names the drivers that serve DRA. `domains` maps each Device Plugin API driver to its resources' prefix."""
    if not dra and not domains:
        return [not_checked("rivals", "no driver is known for this node; pass a config that has one")]
    try:
        found = await _rivals_in_registry(
            root.path(f"{options.kubelet_dir}/plugins_registry"), dra, domains, has_resource
        )
        found += (
            await _rival_device_plugins(root.path(options.device_plugin_dir), domains, has_resource) if domains else []
        )
    except (OSError, msgspec.MsgspecError) as error:
        return [not_checked("rivals", f"the kubelet's plugins cannot be listed: {error}")]
    return found or [ok("rivals", f"no other plugin was found for {short_list([*dra, *domains.values()])}")]
