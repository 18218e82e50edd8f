"""The API server's VolumeAttachments, which an agent that offers a disk lists and watches."""

import asyncio

from devlet.sim.web import Events, Json, Response

PATH = "/apis/storage.k8s.io/v1/volumeattachments"


class AttachmentStore:
    def __init__(self) -> None:
        self.lagging = False
        """While this is set, watches hear of no change."""
        self._items: dict[str, Json] = {}
        self._history: list[Json] = []
        self._watches: list[asyncio.Queue[Json]] = []

    def put(self, item: Json) -> None:
        name = item["metadata"]["name"]
        kind = "MODIFIED" if name in self._items else "ADDED"
        self._items[name] = item
        self._announce(kind, item)

    def delete(self, name: str) -> None:
        self._announce("DELETED", self._items.pop(name))

    def _announce(self, kind: str, item: Json) -> None:
        metadata = {**item["metadata"], "resourceVersion": str(len(self._history) + 1)}
        self._history.append({"type": kind, "object": {**item, "metadata": metadata}})
        for watch in () if self.lagging else self._watches:
            watch.put_nowait(self._history[-1])

    def answer(self, query: dict[str, str]) -> Response:
        if query.get("watch"):
            return 200, self._watch(int(query["resourceVersion"]))
        items = [item for _, item in sorted(self._items.items())]
        start = int(query.get("continue", 0))
        end = start + int(query.get("limit", len(items)))
        more = {"continue": str(end)} if end < len(items) else {}
        return 200, {"metadata": {"resourceVersion": str(len(self._history)), **more}, "items": items[start:end]}

    async def _watch(self, since: int) -> Events:
        pending = asyncio.Queue[Json]()
        for event in () if self.lagging else self._history[since:]:
            pending.put_nowait(event)
        self._watches.append(pending)
        try:
            while True:
                yield await pending.get()
        finally:
            self._watches.remove(pending)
