"""Creates the Kubernetes Events that are about the agent as a whole, such as a config that it has refused.

They are about the Node, and are sent in order. An agent that has no credentials, or no right to create events, sends
none. Whatever an event says is also in the log.
"""

import asyncio
import logging
import time
from collections import deque

from devlet.core.timing import Timing
from devlet.kube.access import Access
from devlet.kube.api import ApiError, Object
from devlet.model.names import printable
from devlet.platform.signal import Signal

log = logging.getLogger(__name__)

# During an outage of the API server, the oldest events are dropped.
_QUEUE_LIMIT = 10
_MESSAGE_LIMIT = 1000


def event_about(node: str, reason: str, message: str, about: Object | None = None, *, is_warning: bool) -> Object:
    """An event from the agent on `node`. Without `about`, it is about that node."""
    # The kubelet puts the node's name in the uid field of its events, and `kubectl describe node` looks for that.
    about = about or {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node}
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": "devlet-", "namespace": about.get("namespace", "default")},
        "involvedObject": about,
        "type": "Warning" if is_warning else "Normal",
        "reason": reason,
        "message": printable(message)[:_MESSAGE_LIMIT],
        "source": {"component": "devlet", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


class NodeEvents:
    def __init__(self, access: Access, timing: Timing) -> None:
        self._access = access
        self._timing = timing
        self._waiting: deque[Object] = deque(maxlen=_QUEUE_LIMIT)
        self._added = Signal()

    def report(self, reason: str, message: str, *, is_warning: bool = True) -> None:
        """`message` continues a sentence that starts with the agent."""
        if self._access.has_credentials:
            node = self._access.node_name
            self._waiting.append(event_about(node, reason, f"the agent on {node} {message}", is_warning=is_warning))
            self._added.notify()

    async def run(self) -> None:
        while True:
            await self._added.until(lambda: self._waiting)
            event = self._waiting.popleft()
            try:
                await (await self._access.client()).request("POST", "/api/v1/namespaces/default/events", event)
            except ApiError as error:
                if not error.transient:
                    log.warning("the event %s is not reported; allow 'create' on events: %s", event["reason"], error)
                    continue
                if len(self._waiting) < _QUEUE_LIMIT:
                    self._waiting.appendleft(event)
                await asyncio.sleep(max(self._timing.slowest_retry, error.retry_after))
