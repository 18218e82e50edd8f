"""The gRPC handlers for the kubelet's NodePrepareResources and NodeUnprepareResources.

One call may name several claims, and the kubelet needs exactly one answer for each (pkg/kubelet/cm/dra/manager.go).
The claims are handled at the same time, and one claim's error never fails another. Every answer is sent before the
kubelet's deadline, so that the pod's event shows our reason and not a bare timeout.

Calls may arrive while another agent still runs the driver, as in a rolling update. They wait until `use` is given a
preparer.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import dra_pb2 as wire
from devlet.kubelet.server import Route, answer_by, unary
from devlet.model.allocation import Claim
from devlet.model.errors import Failure, explain
from devlet.model.names import printable
from devlet.platform.signal import Signal
from devlet.platform.tasks import cancel, unexpected
from devlet.platform.telemetry import about, call_outcome
from devlet.plugins.dra.claims.preparer import ClaimPreparer

log = logging.getLogger(__name__)

# The kubelet abandons a call after this long (pkg/kubelet/cm/dra/plugin). It is used if a call carries no deadline.
_KUBELET_TIMEOUT_SECONDS = 45
# Each wait in a prepare or unprepare ends at the deadline with its own reason. This later limit catches a hung disk.
_OVERRUN_SECONDS = 0.2


class Forwarder:
    """Stands in for the preparer, and has another agent on the node do the work."""

    def __init__(self, endpoint: Path) -> None:
        self._endpoint = endpoint

    async def _call(self, by_version: Mapping[str, methods.Method[Any, Any]], claim: Claim, deadline: float) -> Any:
        method = next(iter(by_version.values()))
        request = method.request(claims=[wire.Claim(namespace=claim.namespace, name=claim.name, uid=claim.uid)])
        with Client(self._endpoint) as client:
            answer = (await client.call(method, request, deadline - time.monotonic())).claims[claim.uid]
        if answer.error:
            raise Failure(answer.error)
        return answer

    async def prepare(self, claim: Claim, deadline: float) -> list[wire.Device]:
        return list((await self._call(methods.PREPARE, claim, deadline)).devices)

    async def unprepare(self, claim: Claim, deadline: float) -> None:
        await self._call(methods.UNPREPARE, claim, deadline)


class DraService:
    def __init__(self) -> None:
        self.waiting_for = "the agent is starting"
        """The error for a call whose deadline passes while there is no preparer."""
        self._preparer: ClaimPreparer | Forwarder | None = None
        self._preparer_changed = Signal()
        self._prepares: dict[str, set[asyncio.Task[list[wire.Device]]]] = defaultdict(set)
        """By claim UID, the prepares that are under way."""

    def routes(self) -> list[Route]:
        return [
            *(unary(method, self._prepare) for method in methods.PREPARE.values()),
            *(unary(method, self._unprepare) for method in methods.UNPREPARE.values()),
        ]

    def use(self, preparer: ClaimPreparer | Forwarder | None) -> None:
        self._preparer = preparer
        self._preparer_changed.notify()

    async def _wait_for_preparer(self, deadline: float) -> ClaimPreparer | Forwarder:
        await self._preparer_changed.until(lambda: self._preparer, deadline - time.monotonic())
        if self._preparer is None:
            raise Failure(self.waiting_for)
        return self._preparer

    async def _prepare_one(self, requested: wire.Claim, deadline: float) -> wire.NodePrepareResourceResponse:
        claim = Claim(requested.namespace, requested.name, requested.uid)

        async def prepare() -> list[wire.Device]:
            async with asyncio.timeout(deadline - time.monotonic() + _OVERRUN_SECONDS):
                preparer = await self._wait_for_preparer(deadline)
                return await preparer.prepare(claim, deadline)

        with about(claim=claim):
            # The prepare has a task of its own, so that an unprepare can cancel it and the call is still answered.
            task = asyncio.create_task(prepare())
            self._prepares[claim.uid].add(task)
            try:
                await asyncio.wait([task])
                if task.cancelled():
                    raise Failure("the claim was unprepared while it was being prepared")
                return wire.NodePrepareResourceResponse(devices=task.result())
            except Exception as error:
                return wire.NodePrepareResourceResponse(error=_report_failure("prepare", error))
            finally:
                self._prepares[claim.uid].discard(task)
                if not self._prepares[claim.uid]:
                    del self._prepares[claim.uid]
                if not task.done():
                    await cancel([task])

    async def _unprepare_one(self, requested: wire.Claim, deadline: float) -> wire.NodeUnprepareResourceResponse:
        claim = Claim(requested.namespace, requested.name, requested.uid)
        # Cancelling a prepare ends only its waiting. A driver hook that it began runs on, and the release follows it.
        for overtaken in self._prepares.get(claim.uid, ()):
            overtaken.cancel()
        with about(claim=claim):
            try:
                async with asyncio.timeout(deadline - time.monotonic() + _OVERRUN_SECONDS):
                    preparer = await self._wait_for_preparer(deadline)
                    await preparer.unprepare(claim, deadline)
            except Exception as error:
                return wire.NodeUnprepareResourceResponse(error=_report_failure("unprepare", error))
        return wire.NodeUnprepareResourceResponse()

    async def _prepare(
        self, request: wire.NodePrepareResourcesRequest, seconds: float | None
    ) -> wire.NodePrepareResourcesResponse:
        deadline = answer_by(seconds or _KUBELET_TIMEOUT_SECONDS)
        answers = await asyncio.gather(*(self._prepare_one(claim, deadline) for claim in request.claims))
        return wire.NodePrepareResourcesResponse(
            claims={claim.uid: answer for claim, answer in zip(request.claims, answers, strict=True)}
        )

    async def _unprepare(
        self, request: wire.NodeUnprepareResourcesRequest, seconds: float | None
    ) -> wire.NodeUnprepareResourcesResponse:
        deadline = answer_by(seconds or _KUBELET_TIMEOUT_SECONDS)
        answers = await asyncio.gather(*(self._unprepare_one(claim, deadline) for claim in request.claims))
        return wire.NodeUnprepareResourcesResponse(
            claims={claim.uid: answer for claim, answer in zip(request.claims, answers, strict=True)}
        )


def _report_failure(call: str, error: Exception) -> str:
    """Log and count one claim's failure, and return the text for the kubelet."""
    reason = "the node is too busy or its disk too slow" if isinstance(error, TimeoutError) else explain(error)
    call_outcome.get().failed = True
    log.warning("cannot %s: %s", call, reason, exc_info=unexpected(error))
    return printable(reason)
