"""Starts and stops the parts that serve DRA for one driver.

During a rolling update a node has two agents. Only the one that holds the driver's file lock, its owner, may run the
driver and write its records. So the plugin has two phases. It connects to the API server and registers with the
kubelet without owning the driver, which leaves the kubelet no moment without a plugin. It prepares claims and
publishes ResourceSlices only between `own` and `disown`. Kubelet calls that arrive before `own` wait for it.
"""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from devlet.core.admission import Admission
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.params import ParamsSchema
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.kube.access import Access
from devlet.kube.api import SLOWEST_RETRY_SECONDS, ApiError
from devlet.kube.resource import NO_DRA, ResourceApi
from devlet.model.allocation import Claim
from devlet.model.driver import Driver
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, background, supervised
from devlet.plugins.dra.claims.allocation import results_on
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector, ClaimState
from devlet.plugins.dra.claims.pods import ClaimReservations
from devlet.plugins.dra.claims.preparer import ClaimPreparer
from devlet.plugins.dra.claims.service import DraService, Forwarder
from devlet.plugins.dra.claims.status import ClaimStatusWriter
from devlet.plugins.dra.health import HealthService
from devlet.plugins.dra.registration import INSTANCE_LENGTH, Registrar
from devlet.plugins.dra.sandboxes.nri_connection import NriConnection
from devlet.plugins.dra.slices.publisher import NOT_PUBLISHED, SlicePublisher

log = logging.getLogger(__name__)

_NO_DRA_RECHECK_SECONDS = 300
# Earlier kubelets keep one registration for each driver, and drop it when either of two instances leaves
# (pkg/kubelet/cm/dra/plugin).
_FIRST_KUBELET_WITH_ROLLING_UPDATE = (1, 33)


@dataclass(frozen=True)
class OwnedDriver:
    """The objects that exist only while this agent owns the driver."""

    driver: Driver[Any]
    params: ParamsSchema
    lifecycle: Lifecycle
    admission: Admission
    usage: DeviceUsage
    ledger: Ledger
    inventory: Inventory
    cdi_files: CdiSpecFiles
    garbage_collector: ClaimGarbageCollector
    nri: NriConnection | None
    """None unless the driver has an `attach` hook."""


class DraPlugin:
    def __init__(self, driver: str, access: Access, registrar: Registrar, timing: Timing) -> None:
        self._driver = driver
        self._access = access
        self._timing = timing
        self.registrar = registrar
        self.service = DraService()
        self._health = HealthService(access.node_name, timing)
        self._owned: OwnedDriver | None = None
        self._api: ResourceApi | None = None
        self._ownership_changed = Signal()
        self._publisher: SlicePublisher | None = None
        self._api_problem: str | None = "it has not reached the API server yet"
        self.absent = False
        """True if the cluster does not serve DRA."""
        self._may_overlap = True
        """True if the kubelet lets this agent register while another agent is still registered for the driver."""

    def own(self, owned: OwnedDriver) -> None:
        """Begin to serve claims and publish slices, now that this agent holds the driver's lock."""
        collector = owned.garbage_collector
        collector.claim_state = self._claim_state
        claim_pods = collector.claim_pods
        claim_pods.reservations = ClaimReservations(
            owned.ledger, claim_pods.pods, self._access.node_name, self._claims_api
        )
        self._owned = owned
        self._ownership_changed.notify()

    def disown(self) -> None:
        self._owned = None
        self.service.use(None)
        self._ownership_changed.notify()

    @property
    def can_forward(self) -> bool:
        return self._may_overlap and self.registrar.problem is None

    async def forward_and_leave(self) -> None:
        """Pass the kubelet's calls to the agent that takes the driver back, until that one has registered.

        A call that failed here, or that found no plugin, would be retried only after a minute.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timing.drain):
                while not (endpoint := self.registrar.other_endpoint()):
                    await asyncio.sleep(self._timing.first_retry)
            self.service.use(Forwarder(endpoint))
            await asyncio.sleep(self._timing.registration_wait)
        await self.registrar.leave()

    def unready(self, owner: bool) -> str | None:
        """Why DRA is not ready, or None. An agent that waits for the driver's lock need not have published slices."""
        if not owner:
            return self._api_problem or (self.registrar.problem if self._may_overlap else None)
        publishing_problem = self._publisher.problem if self._publisher else NOT_PUBLISHED
        return self._api_problem or self.registrar.problem or publishing_problem

    async def caught_up(self) -> None:
        """Wait until the slices show the devices as they are now. Raises `Failure` if that takes long."""
        if self._publisher:
            await self._publisher.caught_up(SLOWEST_RETRY_SECONDS)

    def has_taints(self) -> bool | None:
        """Whether the cluster has device taints. It is known once a fault has been published."""
        return self._publisher.has_taints if self._publisher else None

    def published_names(self) -> list[list[str]]:
        return self._publisher.published_names() if self._publisher else []

    async def _connect(self) -> ResourceApi:
        """Wait until the API server answers and serves DRA."""
        backoff = Backoff(self._timing.first_retry, SLOWEST_RETRY_SECONDS)
        while True:
            try:
                api = await ResourceApi.discover(await self._access.client())
                self.absent = api is None
                if api is not None:
                    self._may_overlap = await self._kubelet_release() >= _FIRST_KUBELET_WITH_ROLLING_UPDATE
                    self._api_problem = None
                    return api
                problem, pause = NO_DRA, float(_NO_DRA_RECHECK_SECONDS)
            except ApiError as error:
                problem, pause = str(error), backoff.next() + error.retry_after
            if problem != self._api_problem:
                self._api_problem = problem
                log.warning("DRA is not served: %s", problem)
            await asyncio.sleep(pause)

    async def _kubelet_release(self) -> tuple[int, ...]:
        """The kubelet's major and minor version. If the Node cannot be read it is empty, which compares as oldest."""
        try:
            node = await self._access.node()
        except ApiError as error:
            if error.transient:
                raise
            return ()
        version = node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "")
        return tuple(map(int, re.findall("[0-9]+", version)[:2]))

    async def run(self, folders: FolderEvents, has_other_owner: Callable[[], bool]) -> None:
        api = self._api = await self._connect()
        if not (self._may_overlap and has_other_owner()):
            await self._ownership_changed.until(lambda: self._owned)
        # For an old kubelet every agent uses one socket path. The kubelet then deregisters a crashed agent's socket
        # before it registers ours. With two paths it might do so afterwards, and drop our registration too.
        instance = secrets.token_hex(INSTANCE_LENGTH // 2) if self._may_overlap else "0" * INSTANCE_LENGTH
        serve = partial(self.registrar.run, instance, [*self.service.routes(), *self._health.routes()], folders)
        async with supervised("serving DRA", serve, self._timing.first_retry):
            while True:
                await self._ownership_changed.until(lambda: self._owned)
                assert self._owned is not None
                await self._serve_while_owned(api, self._owned)

    async def _serve_while_owned(self, api: ResourceApi, owned: OwnedDriver) -> None:
        node, timing = self._access.node_name, self._timing
        usage, ledger, inventory = owned.usage, owned.ledger, owned.inventory
        self.registrar.remove_dead_sockets()
        owned.admission.contended.notify()  # Wakes the garbage collector, which can now ask the API server.
        preparer = ClaimPreparer(
            owned.driver,
            node,
            api,
            owned.lifecycle,
            owned.admission,
            usage,
            ledger,
            inventory,
            owned.params,
            owned.cdi_files,
            owned.garbage_collector,
            timing,
            check_attachable=partial(owned.nri.check_attachable, self._access) if owned.nri else None,
        )
        self.service.use(preparer)
        publisher = self._publisher = SlicePublisher(owned.driver, self._access, api, usage, ledger, inventory, timing)
        status_writer = ClaimStatusWriter(self._driver, node, api, usage, ledger, owned.cdi_files, timing)

        async def publish() -> None:
            # Admission opens once the holders that were already running are known, so their devices are not offered.
            await usage.changed.until(lambda: owned.admission.is_open)
            # A pod that is scheduled before the kubelet knows the driver fails, and waits a minute for its retry.
            await self.registrar.registered.until(lambda: self.registrar.problem is None)
            publisher.expect_wipe()
            with self.registrar.registered.calling(publisher.expect_wipe):
                await publisher.run()

        async def bind() -> None:
            await publisher.has_binding.wait()
            from devlet.plugins.dra.claims.binding import ClaimBinder

            parts = preparer, owned.admission, usage.withholding.failed_bindings, ledger
            await ClaimBinder(self._driver, node, api, *parts, timing, self.caught_up).run()

        binds = owned.driver.prepare_before_binding
        binding = supervised("preparing before binding", bind, timing.first_retry) if binds else None
        try:
            with self._health.following(usage, ledger, inventory):
                async with (
                    background(preparer.complete_adopted_claims()),
                    supervised("publishing slices", publish, timing.first_retry),
                    supervised("writing the status of claims", status_writer.run, timing.first_retry),
                    binding or contextlib.nullcontext(),
                ):
                    await self._ownership_changed.until(lambda: self._owned is not owned)
        finally:
            self.service.use(None)
            self._publisher = None

    async def _claims_api(self) -> ResourceApi | None:
        """None if the cluster has no DRA. The agent may need to read claims before `run` has connected."""
        if self._api or self.absent:
            return self._api
        return await ResourceApi.discover(await self._access.client())

    async def _claim_state(self, claim: Claim) -> ClaimState:
        if self._api is None:
            return ClaimState.NO_API if self.absent else ClaimState.MAYBE_IN_USE
        try:
            found = await self._api.claim(claim.namespace, claim.name)
        except ApiError:
            return ClaimState.MAYBE_IN_USE
        if found is None or found["metadata"]["uid"] != claim.uid:
            return ClaimState.GONE
        is_here = results_on(self._access.node_name, self._driver, found)
        return ClaimState.MAYBE_IN_USE if is_here else ClaimState.UNALLOCATED
