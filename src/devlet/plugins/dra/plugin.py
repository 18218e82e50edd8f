"""Serves DRA for one driver, if the cluster has it."""

import asyncio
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
from devlet.kube.resource import GROUP, ResourceApi
from devlet.model.allocation import Claim
from devlet.model.driver import Driver
from devlet.platform.folders import FolderEvents
from devlet.platform.signal import Signal
from devlet.platform.tasks import Backoff, background, supervised
from devlet.plugins.dra.claims.cdi_files import CdiSpecFiles
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector, ClaimState
from devlet.plugins.dra.claims.pods import Reservations
from devlet.plugins.dra.claims.preparer import Preparer
from devlet.plugins.dra.claims.service import Service
from devlet.plugins.dra.claims.status import Reporter
from devlet.plugins.dra.health import Health
from devlet.plugins.dra.registration import INSTANCE_LENGTH, Registrar
from devlet.plugins.dra.sandboxes.nri_connection import NriConnection, check_attachable
from devlet.plugins.dra.slices.publisher import Publisher

log = logging.getLogger(__name__)

NO_DRA = f"the cluster does not serve {GROUP}; it needs Kubernetes 1.34, or the DynamicResourceAllocation gate"
_LOOK_AGAIN_SECONDS = 300
# Earlier kubelets drop a driver's registration when either of two instances leaves.
_FIRST_WITH_TWO_INSTANCES = (1, 33)


@dataclass(frozen=True)
class OwnedDriver:
    """What exists only once this agent owns the driver on the node."""

    driver: Driver[Any]
    params: ParamsSchema
    lifecycle: Lifecycle
    admission: Admission
    usage: DeviceUsage
    ledger: Ledger
    inventory: Inventory
    specs: CdiSpecFiles
    users: ClaimGarbageCollector
    runtime: NriConnection | None


class DraPlugin:
    """Runs from before the agent owns the driver, so that a successor is registered by the time its forerunner goes."""

    def __init__(self, driver: str, access: Access, registrar: Registrar, timing: Timing) -> None:
        self._driver = driver
        self._access = access
        self._timing = timing
        self.registrar = registrar
        self.service = Service()
        self._health = Health(access.node_name, timing)
        self._owned: OwnedDriver | None = None
        self._api: ResourceApi | None = None
        self._changed = Signal()
        self._publisher: Publisher | None = None
        self._problem: str | None = "it has not reached the API server yet"
        self.absent = False
        """Whether the cluster has no DRA."""
        self.may_overlap = True
        """Whether it registers while another agent owns the driver."""

    def own(self, owned: OwnedDriver) -> None:
        users = owned.users
        users.standing = self._standing
        users.reservations = Reservations(owned.ledger, users.pods, self._access.node_name, self._claims_api)
        self._owned = owned
        self._changed.notify()

    def disown(self) -> None:
        self._owned = None
        self.service.open(None)
        self._changed.notify()

    def unready(self, owner: bool) -> str | None:
        if not owner:
            return self._problem or (self.registrar.problem if self.may_overlap else None)
        published = self._publisher.problem if self._publisher else "its devices are not published yet"
        return self._problem or self.registrar.problem or published

    async def caught_up(self) -> None:
        """Wait until the slices show the devices as they are now. Raises `Failure` if that takes long."""
        if self._publisher:
            await self._publisher.caught_up(SLOWEST_RETRY_SECONDS)

    async def _connect(self) -> ResourceApi:
        backoff = Backoff(self._timing.first_retry, SLOWEST_RETRY_SECONDS)
        while True:
            try:
                api = await ResourceApi.discover(await self._access.client())
                self.absent = api is None
                if api is not None:
                    self.may_overlap = await self._kubelet_release() >= _FIRST_WITH_TWO_INSTANCES
                    self._problem = None
                    return api
                problem, pause = NO_DRA, float(_LOOK_AGAIN_SECONDS)
            except ApiError as error:
                problem, pause = str(error), backoff.next() + error.retry_after
            if problem != self._problem:
                self._problem = problem
                log.warning("DRA is not served: %s", problem)
            await asyncio.sleep(pause)

    async def _kubelet_release(self) -> tuple[int, ...]:
        try:
            node = await self._access.node()
        except ApiError as error:
            if error.transient:
                raise
            return ()
        version = node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", "")
        return tuple(map(int, re.findall("[0-9]+", version)[:2]))

    async def run(self, folders: FolderEvents, has_forerunner: Callable[[], bool]) -> None:
        api = self._api = await self._connect()
        if self.may_overlap and has_forerunner():
            instance = secrets.token_hex(INSTANCE_LENGTH // 2)
        else:
            await self._changed.until(lambda: self._owned)
            # At one path, an old kubelet deregisters the dead socket before it registers ours.
            instance = secrets.token_hex(INSTANCE_LENGTH // 2) if self.may_overlap else "0" * INSTANCE_LENGTH
        serve = partial(self.registrar.run, instance, [*self.service.routes(), *self._health.routes()], folders)
        async with supervised("serving DRA", serve, self._timing.first_retry):
            while True:
                await self._changed.until(lambda: self._owned)
                assert self._owned is not None
                await self._serve(api, self._owned)

    async def _serve(self, api: ResourceApi, owned: OwnedDriver) -> None:
        node = self._access.node_name
        self.registrar.remove_dead_sockets()
        usage, ledger, inventory = owned.usage, owned.ledger, owned.inventory
        owned.admission.contended.notify()
        preparer = Preparer(
            owned.driver,
            node,
            api,
            owned.lifecycle,
            owned.admission,
            usage,
            ledger,
            inventory,
            owned.params,
            owned.specs,
            owned.users,
            self._timing,
        )
        if owned.runtime:
            preparer.check = partial(check_attachable, self._access, owned.runtime)
        self.service.open(preparer)
        publisher = Publisher(owned.driver, self._access, api, usage, ledger, inventory, self._timing)
        reporter = Reporter(self._driver, node, api, usage, ledger, owned.specs, self._timing)
        self._publisher = publisher

        async def publish() -> None:
            await usage.changed.until(lambda: owned.admission.is_open)
            # A pod that is scheduled before the kubelet knows the driver fails, and waits a minute for its retry.
            await self.registrar.registered.until(lambda: self.registrar.problem is None)
            publisher.expect_wipe()
            with self.registrar.registered.calling(publisher.expect_wipe):
                await publisher.run()

        try:
            with self._health.following(usage, ledger, inventory):
                async with (
                    background(preparer.complete_adopted()),
                    supervised("publishing slices", publish, self._timing.first_retry),
                    supervised("writing the status of claims", reporter.run, self._timing.first_retry),
                ):
                    await self._changed.until(lambda: self._owned is not owned)
        finally:
            self.service.open(None)
            self._publisher = None

    async def _claims_api(self) -> ResourceApi | None:
        """None if the cluster has no DRA. The agent may need claims before `run` has connected."""
        if self._api or self.absent:
            return self._api
        return await ResourceApi.discover(await self._access.client())

    async def _standing(self, claim: Claim) -> ClaimState:
        if self._api is None:
            return ClaimState.NO_API if self.absent else ClaimState.MAYBE_IN_USE
        try:
            found = await self._api.claim(claim.namespace, claim.name)
        except ApiError:
            return ClaimState.MAYBE_IN_USE
        if found is None or found["metadata"]["uid"] != claim.uid:
            return ClaimState.GONE
        return ClaimState.MAYBE_IN_USE if (found.get("status") or {}).get("allocation") else ClaimState.UNALLOCATED
