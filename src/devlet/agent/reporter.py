"""The agent's side of the cluster view: keeps this node's report in a Lease, and carries out the requests in it.

`devlet.kube.reports` describes the Lease. The reporter reaches each driver through its control socket, as a command on
the node does. A cordon is therefore stored only on the node, wherever it came from. A request is removed from the Lease
before it is carried out, so none is carried out twice.

The API server gets a write after a change, at most one in `Timing.report_pause`, and a renewal every few minutes.
Nothing that serves a pod waits for the reporter.
"""

import asyncio
import contextlib
import datetime
import math
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from devlet.agent.control import SOCKET_NAME, ask
from devlet.agent.node_status import failures
from devlet.agent.options import driver_dir, holds_dir
from devlet.agent.per_driver.runtime import AgentContext
from devlet.agent.per_driver.supervisor import DriverSupervisor
from devlet.core.record import Record
from devlet.kube import reports
from devlet.kube.access import NO_CREDENTIALS
from devlet.kube.api import SLOWEST_RETRY_SECONDS, ApiError, Object
from devlet.kube.reports import Answer, Destination, Report, Request
from devlet.model.errors import ConfigError, Failure, explain
from devlet.platform.files import FileLock
from devlet.platform.signal import Signal
from devlet.platform.tasks import background, in_thread, keep_running, supervised

# The pod's status shows at once that an agent has died. For any other agent, only a missed renewal shows it.
_RENEW_SECONDS_IN_POD = 300
_RENEW_SECONDS_ON_HOST = 60
_RENEWALS_UNTIL_EXPIRY = 2
# A stalled watch only delays a request, which then fails with a message. So it can be renewed rarely.
_WATCH_SECONDS = (270, 330)
_LAST_REPORT_SECONDS = 2
_KEPT_ANSWERS = 64
_PROBLEM_CHARACTERS = 1000


def _requests_in(lease: Object) -> dict[str, str]:
    return {key: text for key, text in reports.annotations_of(lease).items() if key.startswith(reports.REQUEST_PREFIX)}


def _records(supervisor: DriverSupervisor) -> list[Record]:
    core = supervisor.runtime and supervisor.runtime.core
    return list(core.ledger.records.values()) if core else []


class Reporter:
    def __init__(self, context: AgentContext, supervisors: Callable[[], Sequence[DriverSupervisor]]) -> None:
        assert context.options.report_to
        if not context.access.has_credentials:
            raise ConfigError(f"--report-to is given, and {NO_CREDENTIALS}")
        self._destination = Destination(*context.options.report_to)
        self._context, self._supervisors = context, supervisors
        self._access, self._options = context.access, context.options
        self._node = self._options.node_name
        self._path = self._destination.lease_path(self._node)
        self._renew_seconds = _RENEW_SECONDS_IN_POD if self._options.pod_name else _RENEW_SECONDS_ON_HOST
        self._run = os.urandom(8).hex()
        self._answers: dict[str, Answer] = {}
        self._node_uid = ""
        self._has_reported = False
        """True once a write has been sent, even if its answer never came."""
        self._written = ""
        """The packed report that the Lease has. Empty if it must be written again."""
        self._renew_at = -math.inf
        self._has_requests = False
        self._lease_changed = Signal()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Report inside this block. At its end, an agent outside a pod says that it has stopped."""
        folder = self._context.root.path(holds_dir(self._options.kubelet_dir))
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = FileLock(folder / f"report-{'.'.join(self._destination)}.lock")
        except OSError as error:
            raise Failure(f"cannot use {folder}: {error.strerror}; run as root, or set --kubelet-dir") from None
        with contextlib.closing(lock):
            async with background(self._serve(lock)):
                yield
            if self._has_reported and not self._options.pod_name:
                with contextlib.suppress(Failure, TimeoutError):
                    async with asyncio.timeout(_LAST_REPORT_SECONDS):
                        await self._write(await self._report(stopped=True))

    async def _serve(self, lock: FileLock) -> None:
        """During a rolling update, the older of the node's two agents reports for both until it exits."""
        if not lock.try_acquire():
            await lock.acquire()
        retries = self._options.timing.first_retry, self._options.timing.slowest_retry
        async with supervised("watching for requests", self._watch, *retries):
            await keep_running("reporting to the cluster view", self._keep_reporting, *retries)

    async def _watch(self) -> None:
        client = await self._access.client()
        # With version 0, the server answers from its cache, and begins with the Lease as it is.
        query = {"fieldSelector": f"metadata.name={self._destination.lease_name(self._node)}", "resourceVersion": "0"}
        events = client.watch(reports.leases_path(self._destination.namespace), query, random.randint(*_WATCH_SECONDS))
        async with contextlib.aclosing(events):
            async for event in events:
                if event["type"] == "DELETED":
                    self._written = self._node_uid = ""  # the Node may have been deleted and made again
                    self._lease_changed.notify()
                elif _requests_in(event["object"]):
                    self._has_requests = True
                    self._lease_changed.notify()

    def _fingerprint(self) -> object:
        """A value that is cheap to make, and that changes whenever the report may.

        Readiness and a claim's list of pods have no signal to wait for, so this is compared at intervals, as the
        kubelet's readiness probe is made.
        """
        return self._context.config_problem(), [
            (
                each.entry.name,
                each.problems(),
                id(each.runtime),
                each.runtime and (each.runtime.inventory.error, each.runtime.inventory.changed.count),
                each.runtime and each.runtime.core and each.runtime.core.usage.changed.count,
                [(record.pod, record.pod_uids) for record in _records(each)],
            )
            for each in self._supervisors()
        ]

    async def _keep_reporting(self) -> None:
        pause, reported = self._options.timing.report_pause, None
        await asyncio.sleep(pause / 5)  # most drivers have started by then, which saves a write
        while True:
            seen = self._lease_changed.count
            if self._has_requests:
                await self._answer_requests()
                reported = None
            fingerprint, is_due = self._fingerprint(), time.monotonic() >= self._renew_at or not self._written
            # A driver that does not run here may run in the other agent, whose changes this one cannot see.
            if is_due or fingerprint != reported or not all(each.runtime for each in self._supervisors()):
                packed = await self._report()
                if is_due or packed != self._written:
                    await self._write(packed)
                reported = fingerprint
            await self._lease_changed.wait(seen, pause)

    async def _ask(self, driver: str, **request: object) -> Any:
        path = self._context.root.path(driver_dir(self._options.kubelet_dir, driver)) / SOCKET_NAME
        try:
            return await in_thread(partial(ask, path, **request))
        except OSError as error:
            raise Failure(f"{driver} does not answer ({explain(error)})") from None

    async def _driver_report(self, supervisor: DriverSupervisor) -> reports.Driver:
        name = supervisor.entry.name
        try:
            status = await self._ask(name, command="status")
            driver = msgspec.convert({**status, "problems": failures(status)}, reports.Driver)
        except Failure as error:
            problems = [problem.removeprefix(f"{name}: ") for problem in supervisor.problems()]
            driver = reports.Driver(name, problems or [str(error)])
        driver.problems = [problem[:_PROBLEM_CHARACTERS] for problem in driver.problems]
        driver.apis = list(supervisor.apis)
        return driver

    async def _report(self, *, stopped: bool = False) -> str:
        drivers = [await self._driver_report(supervisor) for supervisor in self._supervisors()]
        return reports.pack(Report(self._run, self._options.pod_name, stopped, drivers, self._answers))

    async def _write(self, packed: str) -> None:
        self._node_uid = self._node_uid or (await self._access.node())["metadata"]["uid"]
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self._destination.lease_name(self._node),
                "labels": self._destination.labels(self._node),
                "annotations": {reports.REPORT_ANNOTATION: packed},
                # Kubernetes then deletes the Lease with the Node.
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": self._node_uid}],
            },
            "spec": {
                "renewTime": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
                "leaseDurationSeconds": self._renew_seconds * _RENEWALS_UNTIL_EXPIRY + SLOWEST_RETRY_SECONDS,
            },
        }
        self._has_reported = True
        self._written = packed  # set first, so that a deletion that is seen during the write is not forgotten
        try:
            # A server-side apply makes the Lease if it is missing, and leaves a workstation's annotations alone.
            await (await self._access.client()).request(
                "PATCH",
                self._path,
                lease,
                query={"fieldManager": "devlet", "force": "true"},
                headers={"Content-Type": "application/apply-patch+yaml"},
            )
        except BaseException:
            self._written = ""
            raise
        self._renew_at = time.monotonic() + self._renew_seconds * random.uniform(0.9, 1)

    async def _take_requests(self) -> dict[str, str]:
        """Remove the requests from the Lease. The version check fails if one was withdrawn in the meantime."""
        client = await self._access.client()
        while (lease := await client.request_unless_missing("GET", self._path)) and (requests := _requests_in(lease)):
            removal = {"resourceVersion": lease["metadata"]["resourceVersion"], "annotations": dict.fromkeys(requests)}
            try:
                await client.request("PATCH", self._path, {"metadata": removal}, headers=reports.MERGE_PATCH)
            except ApiError as error:
                if error.status != 409:
                    raise
            else:
                return requests
        return {}

    async def _answer_requests(self) -> None:
        self._has_requests = False
        try:
            requests = await self._take_requests()
        except ApiError:
            self._has_requests = True
            raise
        self._answers |= zip(requests, await asyncio.gather(*map(self._carry_out, requests.values())), strict=True)
        self._answers = dict(list(self._answers.items())[-_KEPT_ANSWERS:])

    async def _carry_out(self, text: str) -> Answer:
        try:
            request = msgspec.json.decode(text, type=Request)
            if request.run != self._run:
                raise Failure("the agent has restarted since the request was made; run the command again")
            if request.driver not in (supervisor.entry.name for supervisor in self._supervisors()):
                raise Failure(f"the agent does not serve {request.driver!r:.80}")
            details = {"reason": request.reason, "draining": request.draining} if request.command == "cordon" else {}
            reply = await self._ask(request.driver, command=request.command, device=request.device, **details)
        except (msgspec.DecodeError, RecursionError) as error:
            return Answer(error=f"the agent does not understand the request ({error!s:.200})")
        except Failure as error:
            return Answer(error=str(error)[:_PROBLEM_CHARACTERS])
        return Answer(reply["changed"], reply["warning"])
