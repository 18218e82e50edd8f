"""Other plugins that serve one of our names. The kubelet follows whichever spoke last, and reports nothing."""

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
from devlet.model.doctor import Result, finding, not_checked, ok, some
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot
from devlet.plugins.deviceplugin.endpoint import KUBELET_SOCKET, socket_prefix
from devlet.plugins.dra.registrar import INSTANCE_LENGTH

_CALL_SECONDS = 3
_OUR_ENDPOINT = re.compile(rf".*/(dra|devlet-\w{{8}})-\w{{{INSTANCE_LENGTH}}}\.sock")
_FIX = "stop the other plugin on this node, or give this driver another name or domain"

Serves = Callable[[str, str], Awaitable[bool]]
"""Whether that driver has that resource."""


class _Data(msgspec.Struct):
    RegisteredDevices: dict[str, list[str] | None] | None = None


class _Checkpoint(msgspec.Struct):
    Data: _Data


def _is_live(path: Path) -> bool:
    try:
        sockets.connect(path).close()
    except OSError:
        return False
    return True


async def _info(path: Path) -> registration_pb2.PluginInfo | None:
    with contextlib.suppress(RpcError), Client(path, probing=True) as client:
        return await client.call(methods.GET_INFO, registration_pb2.InfoRequest(), _CALL_SECONDS)
    return None


async def _own_ids(path: Path) -> set[str]:
    """Only ever for devlet's sockets: a second watcher would take other plugins' updates from the kubelet."""
    with contextlib.suppress(RpcError, TimeoutError), Client(path) as client:
        replies = client.stream(methods.LIST_AND_WATCH, deviceplugin_pb2.Empty())
        async with asyncio.timeout(_CALL_SECONDS), contextlib.aclosing(replies):
            return {device.ID for device in (await anext(replies)).devices}
    return set()


async def _watched(folder: Path, dra: Collection[str], domains: Mapping[str, str], serves: Serves) -> list[Result]:
    names_in(folder)  # raises if it is not ours to see, where a walk would pass over it
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    paths = [path for path in sorted(paths) if path.is_socket() and not path.name.startswith(".")]
    found = []
    for path, info in zip(paths, await asyncio.gather(*map(_info, paths)), strict=True):
        if info is None or _OUR_ENDPOINT.fullmatch(info.endpoint):
            continue
        domain, _, resource = info.name.partition("/")
        ours = [
            await serves(name, resource) for name in domains if info.type == "DevicePlugin" and domains[name] == domain
        ]
        if any(ours) or (info.type == "DRAPlugin" and info.name in dra):
            found.append(finding("rivals", f"another plugin registers {info.name}, through {path.name}", _FIX))
    return found


async def _registered(folder: Path, domains: Mapping[str, str], serves: Serves) -> list[Result]:
    """A device plugin's socket does not say what it serves. The kubelet's record shows IDs that are not ours."""
    live = [name for name in names_in(folder) if name != KUBELET_SOCKET and _is_live(folder / name)]
    found = []
    for driver, domain in domains.items():
        others = [name for name in live if not name.startswith(socket_prefix(driver))]
        if not others or not (folder / DEVICE_CHECKPOINT).exists():
            continue
        record = msgspec.json.decode((folder / DEVICE_CHECKPOINT).read_bytes(), type=_Checkpoint)
        own = set[str]().union(*await asyncio.gather(*(_own_ids(folder / name) for name in live if name not in others)))
        for resource, ids in (record.Data.RegisteredDevices or {}).items():
            prefix, _, name = resource.partition("/")
            if prefix == domain and ids and own.isdisjoint(ids) and await serves(driver, name):
                problem = f"the kubelet has {resource} from another plugin, with the devices {some(ids)}"
                found.append(finding("rivals", f"{problem}; the other sockets are {some(others)}", _FIX))
    return found


async def check_rivals(
    options: Options, root: HostRoot, dra: Collection[str], domains: Mapping[str, str], serves: Serves
) -> list[Result]:
    """`dra` has the DRA drivers' names, and `domains` each device plugin's domain by its driver's name."""
    if not dra and not domains:
        return [not_checked("rivals", "no driver is known for this node; pass a config that has one")]
    try:
        found = await _watched(root.path(f"{options.kubelet_dir}/plugins_registry"), dra, domains, serves)
        found += await _registered(root.path(options.device_plugin_dir), domains, serves) if domains else []
    except (OSError, msgspec.MsgspecError) as error:
        return [not_checked("rivals", f"the kubelet's plugins cannot be listed: {error}")]
    return found or [ok("rivals", f"no other plugin shows for {some([*dra, *domains.values()])}")]
