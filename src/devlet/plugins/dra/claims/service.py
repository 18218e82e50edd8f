"""NodePrepareResources and NodeUnprepareResources: one answer for each claim, and in time."""

import asyncio
import logging
import time
from collections import defaultdict

from devlet.kubelet import methods
from devlet.kubelet.proto import dra_pb2 as wire
from devlet.kubelet.server import Route, answer_by, unary
from devlet.model.allocation import Claim
from devlet.model.errors import Failure, explain
from devlet.model.names import printable
from devlet.platform.signal import Signal
from devlet.platform.tasks import cancel, unexpected
from devlet.platform.telemetry import about, call_outcome
from devlet.plugins.dra.claims.preparer import Preparer

log = logging.getLogger(__name__)

_KUBELET_SECONDS = 45
# Every wait in a prepare or unprepare ends at its deadline with a reason of its own. This catches a disk that hangs.
_OVERRUN_SECONDS = 0.2


class Service:
    """Calls are held until `open`, as they may come while an earlier agent still owns the ledger."""

    def __init__(self) -> None:
        self.waiting_for = "the agent is starting"
        self._preparer: Preparer | None = None
        self._opened = Signal()
        self._preparing: dict[str, set[asyncio.Task[list[wire.Device]]]] = defaultdict(set)

    def routes(self) -> list[Route]:
        return [
            *(unary(method, self._prepare) for method in methods.PREPARE.values()),
            *(unary(method, self._unprepare) for method in methods.UNPREPARE.values()),
        ]

    def open(self, preparer: Preparer | None) -> None:
        self._preparer = preparer
        self._opened.notify()

    async def _ready(self, deadline: float) -> Preparer:
        await self._opened.until(lambda: self._preparer, deadline - time.monotonic())
        if self._preparer is None:
            raise Failure(self.waiting_for)
        return self._preparer

    async def _prepare_one(self, asked: wire.Claim, deadline: float) -> wire.NodePrepareResourceResponse:
        claim = Claim(asked.namespace, asked.name, asked.uid)

        async def prepare() -> list[wire.Device]:
            async with asyncio.timeout(deadline - time.monotonic() + _OVERRUN_SECONDS):
                return await (await self._ready(deadline)).prepare(claim, deadline)

        with about(claim=claim):
            task = asyncio.create_task(prepare())
            self._preparing[claim.uid].add(task)
            try:
                await asyncio.wait([task])
                if task.cancelled():
                    raise Failure("the claim was unprepared while it was being prepared")
                return wire.NodePrepareResourceResponse(devices=task.result())
            except Exception as error:
                return wire.NodePrepareResourceResponse(error=_refuse("prepare", error))
            finally:
                self._preparing[claim.uid].discard(task)
                if not self._preparing[claim.uid]:
                    del self._preparing[claim.uid]
                if not task.done():
                    await cancel([task])

    async def _unprepare_one(self, asked: wire.Claim, deadline: float) -> wire.NodeUnprepareResourceResponse:
        claim = Claim(asked.namespace, asked.name, asked.uid)
        # These only wait. A hook that one of them began runs on, and the release comes after it.
        for overtaken in self._preparing.get(claim.uid, ()):
            overtaken.cancel()
        with about(claim=claim):
            try:
                async with asyncio.timeout(deadline - time.monotonic() + _OVERRUN_SECONDS):
                    await (await self._ready(deadline)).unprepare(claim, deadline)
            except Exception as error:
                return wire.NodeUnprepareResourceResponse(error=_refuse("unprepare", error))
        return wire.NodeUnprepareResourceResponse()

    async def _prepare(
        self, request: wire.NodePrepareResourcesRequest, seconds: float | None
    ) -> wire.NodePrepareResourcesResponse:
        deadline = answer_by(seconds or _KUBELET_SECONDS)
        answers = await asyncio.gather(*(self._prepare_one(claim, deadline) for claim in request.claims))
        return wire.NodePrepareResourcesResponse(
            claims={claim.uid: answer for claim, answer in zip(request.claims, answers, strict=True)}
        )

    async def _unprepare(
        self, request: wire.NodeUnprepareResourcesRequest, seconds: float | None
    ) -> wire.NodeUnprepareResourcesResponse:
        deadline = answer_by(seconds or _KUBELET_SECONDS)
        answers = await asyncio.gather(*(self._unprepare_one(claim, deadline) for claim in request.claims))
        return wire.NodeUnprepareResourcesResponse(
            claims={claim.uid: answer for claim, answer in zip(request.claims, answers, strict=True)}
        )


def _refuse(call: str, error: Exception) -> str:
    reason = "the node is too busy or its disk too slow" if isinstance(error, TimeoutError) else explain(error)
    call_outcome.get().failed = True
    log.warning("cannot %s: %s", call, reason, exc_info=unexpected(error))
    return printable(reason)
