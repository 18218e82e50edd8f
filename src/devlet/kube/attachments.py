"""Tracks the volumes that Kubernetes' own storage has attached to this node, so that their disks are never offered.

VolumeAttachments have no field selector for their node (kubernetes/kubernetes#88387), so a list or a watch carries
those of the whole cluster. To keep that affordable, they are followed only while the node has a disk that is otherwise
free, they are listed in pages, only this node's are kept, and a watch that ends is resumed without another list.

Any failure, whether an outage or a refusal, makes the attachments unknown. `current` then raises with the reason, so
that the caller withholds its disks and says why, while a background task keeps trying.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Collection

from devlet.hardware.attached import TRANSPORTS, Attachment
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, WATCH_SECONDS, ApiError, Object, segment
from devlet.model.errors import Failure, explain
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, cancel

_PATH = "/apis/storage.k8s.io/v1/volumeattachments"
_PAGE_SIZE = 500
# PreStartContainer may be waiting for the list, and the kubelet gives that call 30 s
# (staging/src/k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/constants.go).
_WAIT_SECONDS = 15
# The field that identifies a PersistentVolume's disk, by volume type. CSI drivers also attach the in-tree types.
_HANDLE_FIELDS = {
    "csi": "volumeHandle",
    "awsElasticBlockStore": "volumeID",
    "gcePersistentDisk": "pdName",
    "cinder": "volumeID",
    "azureDisk": "diskURI",
}
# The RBAC rules that this module needs.
RULES = (
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["persistentvolumes"], "verbs": ["get"]},
    {"apiGroups": ["storage.k8s.io"], "resources": ["volumeattachments"], "verbs": ["list", "watch"]},
)


def _volume_handle(spec: Object) -> str:
    return next((str(spec[kind].get(field, "")) for kind, field in _HANDLE_FIELDS.items() if kind in spec), "")


def _in_node_status(node: Object) -> list[Attachment]:
    """The volumes in the Node's status. Each is named PLUGIN/ID, and a CSI volume's ID is DRIVER^HANDLE."""
    status = node.get("status") or {}
    found = []
    for name in {*(each["name"] for each in status.get("volumesAttached") or ()), *(status.get("volumesInUse") or ())}:
        source = f"{name} in the Node's status"
        if name.startswith("kubernetes.io/csi/"):
            driver, _, handle = name.removeprefix("kubernetes.io/csi/").partition("^")
            found.append(Attachment(source, driver, handle))
        found += [Attachment(source, plugin) for plugin in TRANSPORTS if name.startswith(f"{plugin}/")]
    return sorted(found, key=lambda attachment: attachment.source)


class Attachments:
    def __init__(self, access: Access, on_change: Callable[[], None]) -> None:
        self._access = access
        self._on_change = on_change
        self._task: asyncio.Task[None] | None = None
        self._disks: frozenset[str] = frozenset()
        """The disks that were on the node before the current list began."""
        self._objects: dict[str, Attachment] | None = None
        """This node's VolumeAttachments by name. None while they are unknown."""
        self._in_node_status: list[Attachment] = []
        self._problem: str | None = None
        self._progress = Signal()

    async def close(self) -> None:
        task, self._task, self._disks, self._objects = self._task, None, frozenset(), None
        await cancel([task] if task else [])

    async def current(self, disks: Collection[str], *, afresh: bool) -> list[Attachment]:
        """This node's attachments, as of a moment when all of `disks` were present. Raises `Failure` if unknown.

        Kubernetes creates an attachment before its disk appears, but a watch may lag. A new disk therefore causes a
        new list, as does `afresh`.
        """
        if not self._access.has_credentials:
            raise Failure(NO_CREDENTIALS)
        if afresh or not self._disks.issuperset(disks):
            await self.close()
            self._disks, self._problem = frozenset(disks), None
            self._task = asyncio.create_task(self._follow())
            await self._progress.until(lambda: self._objects is not None or bool(self._problem), _WAIT_SECONDS)
        elif self._objects is not None and self._only_in_node_status():  # no watch event reports their removal
            self._in_node_status = _in_node_status(await self._access.node())
        if self._objects is None:
            self._problem = self._problem or "the API server has not listed the VolumeAttachments yet"
            raise Failure(self._problem)
        return [*self._objects.values(), *self._only_in_node_status()]

    def _only_in_node_status(self) -> list[Attachment]:
        known = {each.short_handle for each in (self._objects or {}).values() if each.handle}
        return [each for each in self._in_node_status if each.short_handle not in known]

    async def _follow(self) -> None:
        backoff = Backoff(1, 4 * SLOWEST_RETRY_SECONDS)
        while True:
            began, pause = time.monotonic(), 0.0
            try:
                await self._list_and_watch()
            except Exception as error:
                problem = explain(error)
                if isinstance(error, ApiError):
                    pause = error.retry_after
                    problem += "; 'devlet manifests --disks' grants that permission" if error.status == 403 else ""
                # An expired watch (410) is routine, so the last list stays in use until the next. That is safe because
                # the caller lists afresh before it gives a disk to a pod.
                if not (isinstance(error, ApiError) and error.status == 410 and self._objects is not None):
                    self._update(None, problem)
            if time.monotonic() - began > WATCH_SECONDS[0]:
                backoff.reset()
            await asyncio.sleep(max(pause, backoff.next()))

    def _update(self, objects: dict[str, Attachment] | None, problem: str | None = None) -> None:
        # `current` is waiting for the first result and will return it, so that one needs no callback.
        is_first_result = self._objects is None and self._problem is None
        has_changed = (objects, problem) != (self._objects, self._problem)
        self._objects, self._problem = objects, problem
        self._progress.notify()
        if has_changed and not is_first_result:
            self._on_change()

    async def _list_and_watch(self) -> None:
        client, objects, query = await self._access.client(), {}, {"limit": str(_PAGE_SIZE)}
        while True:
            page = await client.request("GET", _PATH, query=query)
            for item in filter(self._is_on_this_node, page.get("items") or ()):
                objects[item["metadata"]["name"]] = await self._attachment(item)
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        version = page["metadata"]["resourceVersion"]
        del page  # or it would stay in memory for as long as the watch runs
        self._in_node_status = _in_node_status(await self._access.node())
        self._update(dict(objects))
        while True:
            events = client.watch(_PATH, {"resourceVersion": version}, random.randint(*WATCH_SECONDS))
            async with contextlib.aclosing(events):
                async for event in events:
                    item = event["object"]
                    version = item["metadata"]["resourceVersion"]
                    if event["type"] == "BOOKMARK" or not self._is_on_this_node(item):
                        continue
                    if event["type"] == "DELETED":
                        objects.pop(item["metadata"]["name"], None)
                    else:
                        objects[item["metadata"]["name"]] = await self._attachment(item)
                    self._update(dict(objects))
            await asyncio.sleep(1)  # a server that is shutting down ends each watch at once

    def _is_on_this_node(self, item: Object) -> bool:
        return bool(item["spec"]["nodeName"] == self._access.node_name)

    async def _attachment(self, item: Object) -> Attachment:
        source = item["spec"]["source"]
        volume, spec = source.get("persistentVolumeName") or "", source.get("inlineVolumeSpec") or {}
        if volume:
            client = await self._access.client()
            found = await client.request_unless_missing("GET", f"/api/v1/persistentvolumes/{segment(volume)}")
            spec = found["spec"] if found else spec
        metadata = (item.get("status") or {}).get("attachmentMetadata") or {}
        paths = tuple(sorted(value for value in metadata.values() if value.startswith("/dev/")))
        name = f"VolumeAttachment {item['metadata']['name']}"
        return Attachment(name, item["spec"]["attacher"], _volume_handle(spec), volume, paths)
