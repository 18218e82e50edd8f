"""The simulated API server's storage for the two kinds that the agent watches: ResourceSlices and VolumeAttachments.

Each store numbers its changes and keeps their history, so that a watch can resume from a `resourceVersion`. The agent
writes slices, so their store also has Kubernetes' preconditions and validation. It only reads VolumeAttachments, to
learn which disks a CSI driver uses, and a test puts those in directly.
"""

import asyncio
import contextlib
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from devlet.sim.controlplane.http import ApiError, Events, Response, not_found
from devlet.sim.controlplane.schema import GROUP, served_slice
from devlet.sim.controlplane.validation import prepare_for_storage, slice_problems
from devlet.sim.objects import Json
from devlet.sim.release import Release

RESOURCE = f"resourceslices.{GROUP}"
Selector = dict[str, str]


def parse_selector(text: str) -> Selector:
    """Turn a field selector into the value that each named field of a slice's spec must have."""
    selector = {}
    for term in filter(None, text.split(",")):
        name, _, value = term.replace("==", "=").partition("=")
        if name not in ("spec.nodeName", "spec.driver"):
            raise ApiError(400, "BadRequest", f"field label not supported: {name}")
        selector[name.removeprefix("spec.")] = value
    return selector


def _selects(selector: Selector, item: Json) -> bool:
    return all(item["spec"].get(name) == value for name, value in selector.items())


@dataclass(eq=False)
class SliceWatch:
    selector: Selector
    pending: asyncio.Queue[tuple[str, Json] | ApiError | None] = field(default_factory=asyncio.Queue)
    """Events to send. An ApiError ends the watch with that error, and None ends it cleanly."""
    stalled: bool = False

    def send_if_selected(self, kind: str, item: Json) -> None:
        if _selects(self.selector, item):
            self.pending.put_nowait((kind, item))


class SliceStore:
    """Stored objects are never changed in place, so the history and the callers can share them."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self.on_write: Callable[[Json], None] = lambda item: None
        self.revision = 1
        self.watches: list[SliceWatch] = []
        self._items: dict[str, Json] = {}
        self._history: list[tuple[str, Json]] = []
        self._oldest_revision = 0

    def select(self, selector: Selector) -> list[Json]:
        return [item for _, item in sorted(self._items.items()) if _selects(selector, item)]

    def get(self, name: str) -> Json:
        if name not in self._items:
            raise not_found(RESOURCE, name)
        return self._items[name]

    def create(self, new: Json, dry_run: bool = False) -> Json:
        metadata = dict(new["metadata"])
        if metadata.get("resourceVersion"):
            raise ApiError(500, "InternalError", "resourceVersion should not be set on objects to be created")
        if not metadata.get("name") and metadata.get("generateName"):
            # Kubernetes cuts the prefix to 58 characters and adds five random ones.
            suffix = "".join(random.choices("bcdfghjklmnpqrstvwxz2456789", k=5))
            metadata["name"] = metadata["generateName"][:58] + suffix
        created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        new = new | {"metadata": metadata | {"uid": str(uuid.uuid4()), "generation": 1, "creationTimestamp": created}}
        prepare_for_storage(new["spec"], None, self._release)
        self._validate(new, None)
        if metadata["name"] in self._items:
            raise ApiError(409, "AlreadyExists", f'{RESOURCE} "{metadata["name"]}" already exists')
        return new if dry_run else self._commit("ADDED", new)

    def update(self, name: str, new: Json) -> Json:
        if new["metadata"].get("name") != name:
            raise ApiError(400, "BadRequest", f"the name of the object does not match the name on the URL ({name})")
        old = self._get_with_preconditions(name, new["metadata"])
        prepare_for_storage(new["spec"], old["spec"], self._release)
        kept = {key: old["metadata"][key] for key in ("uid", "generation", "creationTimestamp", "resourceVersion")}
        kept["generation"] += new["spec"] != old["spec"]
        new = new | {"metadata": new["metadata"] | kept}
        self._validate(new, old)
        return old if new == old else self._commit("MODIFIED", new)

    def delete(self, name: str, preconditions: Json) -> Json:
        return self._commit("DELETED", self._get_with_preconditions(name, preconditions))

    def wipe(self, selector: Selector) -> None:
        """Delete the selected slices, as the kubelet does when it starts or a driver leaves."""
        for item in self.select(selector):
            self._commit("DELETED", item)

    def _get_with_preconditions(self, name: str, expected: Json) -> Json:
        old = self.get(name)
        for key in ("uid", "resourceVersion"):
            if expected.get(key) and expected[key] != old["metadata"][key]:
                reason = f"the object has been modified: its {key} is {old['metadata'][key]}, not {expected[key]}"
                raise ApiError(409, "Conflict", f'Operation cannot be fulfilled on {RESOURCE} "{name}": {reason}')
        return old

    def _validate(self, new: Json, old: Json | None) -> None:
        if problems := "; ".join(slice_problems(new, old, self._release)):
            raise ApiError(422, "Invalid", f'ResourceSlice "{new["metadata"].get("name")}" is invalid: {problems}')

    def _commit(self, kind: str, item: Json) -> Json:
        self.revision += 1
        item = item | {"metadata": item["metadata"] | {"resourceVersion": str(self.revision)}}
        self._items[item["metadata"]["name"]] = item
        if kind == "DELETED":
            del self._items[item["metadata"]["name"]]
        else:
            self.on_write(item)
        self._history.append((kind, item))
        for watch in self.watches:
            watch.send_if_selected(kind, item)
        return item

    def compact(self) -> None:
        """Forget the history, as etcd's compaction does, and end the open watches with 410 Gone."""
        self.revision += 1
        self._oldest_revision = self.revision
        self._history.clear()
        for watch in self.watches:
            watch.pending.put_nowait(self._expired_error())

    def end_watches(self) -> None:
        """End the open watches with no error, as when the API server shuts down."""
        for watch in self.watches:
            watch.pending.put_nowait(None)

    def _expired_error(self) -> ApiError:
        return ApiError(410, "Expired", f"too old resource version ({self._oldest_revision})")

    async def watch(self, selector: Selector, since: int, version: str, seconds: float | None) -> Events:
        """Yield the changes after the revision `since`. A watch from 0 first gets every slice that exists."""
        watch = SliceWatch(selector)
        if 0 < since < self._oldest_revision:
            watch.pending.put_nowait(self._expired_error())
        for kind, item in self._history if since else [("ADDED", item) for item in self._items.values()]:
            if int(item["metadata"]["resourceVersion"]) > since:
                watch.send_if_selected(kind, item)
        deadline = seconds and asyncio.get_running_loop().time() + seconds
        self.watches.append(watch)
        try:
            while True:
                change = None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        change = await watch.pending.get()
                if watch.stalled:
                    await asyncio.Event().wait()
                if not isinstance(change, tuple):
                    break
                yield {"type": change[0], "object": served_slice(change[1], version)}
            if change:
                yield {"type": "ERROR", "object": change.status}
        finally:
            self.watches.remove(watch)


class AttachmentStore:
    """The changes of the Node and of claims are each kept in one of these too, for their watches."""

    def __init__(self) -> None:
        self.lagging = False
        """While true, watches get no events, but a list is up to date."""
        self._items: dict[str, Json] = {}
        self._history: list[Json] = []
        self._watches: list[asyncio.Queue[Json]] = []

    @property
    def revision(self) -> int:
        return len(self._history)

    def put(self, item: Json) -> None:
        name = "/".join(filter(None, [item["metadata"].get("namespace"), item["metadata"]["name"]]))
        kind = "MODIFIED" if name in self._items else "ADDED"
        self._items[name] = item
        self._notify_watches(kind, item)

    def delete(self, name: str) -> None:
        self._notify_watches("DELETED", self._items.pop(name))

    def _notify_watches(self, kind: str, item: Json) -> None:
        metadata = {**item["metadata"], "resourceVersion": str(len(self._history) + 1)}
        self._history.append({"type": kind, "object": {**item, "metadata": metadata}})
        for watch in () if self.lagging else self._watches:
            watch.put_nowait(self._history[-1])

    def answer(self, query: dict[str, str]) -> Response:
        """Answer a watch, or one page of a list."""
        if query.get("watch"):
            return 200, self._watch(int(query["resourceVersion"]), int(query.get("timeoutSeconds", 0)) or None)
        items = [item for _, item in sorted(self._items.items())]
        start = int(query.get("continue", 0))
        end = start + int(query.get("limit", len(items)))
        more = {"continue": str(end)} if end < len(items) else {}
        return 200, {"metadata": {"resourceVersion": str(len(self._history)), **more}, "items": items[start:end]}

    async def _watch(self, since: int, seconds: float | None) -> Events:
        pending = asyncio.Queue[Json]()
        for event in () if self.lagging else self._history[since:]:
            pending.put_nowait(event)
        deadline = seconds and asyncio.get_running_loop().time() + seconds
        self._watches.append(pending)
        try:
            while True:
                async with asyncio.timeout_at(deadline):
                    event = await pending.get()
                yield event
        except TimeoutError:
            return
        finally:
            self._watches.remove(pending)
