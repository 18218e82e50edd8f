"""When a claim's devices may be released, decided from given pod states, checkpoint and API answers."""

import asyncio
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from devlet.core.record import DraDetails, Record
from devlet.core.timing import Timing
from devlet.kubelet.checkpoints import ClaimEntry
from devlet.kubelet.pods import PodState
from devlet.model.allocation import Claim
from devlet.model.errors import Failure
from devlet.platform.signal import Signal
from devlet.plugins.dra.claims.garbage_collector import ClaimGarbageCollector, ClaimState
from devlet.plugins.dra.claims.pods import ClaimPods, update_pod_uids
from devlet.plugins.dra.claims.preparer import ClaimPreparer

CLAIM = Claim("default", "gpu", "claim-uid")
IN_CHECKPOINT = {CLAIM.uid: ClaimEntry("default", "gpu", ("pod-uid",), {})}


@pytest.fixture
def record():
    details = DraDetails(claim=CLAIM)
    return Record(id="r", api="dra", slots={"b0": "b0"}, pod_uids=("pod-uid",), begun_boot="boot", dra=details)


@pytest.fixture
def ledger(record):
    return mock.Mock(records={record.id: record}, reserved={}, boot="boot", of_claim=lambda uid: [record])


def pods_in(state):
    async def running(uids):
        return uids if state is PodState.RUNNING else set()

    return SimpleNamespace(states=lambda uids: dict.fromkeys(uids, state), running=running)


def checkpoint_with(entries):
    return SimpleNamespace(read=lambda: entries)


async def sweep_releases(ledger, pod_state, entries, ask_api):
    lifecycle, swept = mock.Mock(), asyncio.Event()
    contended = Signal()

    async def wait_for_next_sweep(*_):
        swept.set()
        await asyncio.Future()

    contended.wait = wait_for_next_sweep
    admission = SimpleNamespace(contended=contended)
    collector = ClaimGarbageCollector(
        "driver", lifecycle, admission, ledger, None, pods_in(pod_state), checkpoint_with(entries), Timing()
    )
    collector.claim_state = mock.AsyncMock(side_effect=lambda claim: ask_api(collector))
    task = asyncio.create_task(collector.run(Signal()))
    await asyncio.wait_for(swept.wait(), 5)
    task.cancel()
    await asyncio.wait([task])
    return lifecycle.begin_release.called


@pytest.mark.parametrize(
    ("pod_state", "entries", "claim_state", "released"),
    [
        (PodState.RUNNING, {}, ClaimState.GONE, False),
        (PodState.IDLE, IN_CHECKPOINT, ClaimState.GONE, False),
        (PodState.IDLE, None, ClaimState.GONE, False),
        (PodState.IDLE, {}, ClaimState.GONE, True),
        (PodState.ABSENT, IN_CHECKPOINT, ClaimState.GONE, True),
        (PodState.ABSENT, IN_CHECKPOINT, ClaimState.UNALLOCATED, False),
        (PodState.ABSENT, {}, ClaimState.UNALLOCATED, True),
        (PodState.ABSENT, {}, ClaimState.MAYBE_IN_USE, False),
        (PodState.ABSENT, None, ClaimState.NO_API, True),
        (PodState.UNKNOWN, None, ClaimState.NO_API, False),
    ],
)
async def test_claim_is_swept_only_if_no_pod_can_use_it(ledger, pod_state, entries, claim_state, released):
    assert await sweep_releases(ledger, pod_state, entries, lambda collector: claim_state) is released


async def test_claim_that_is_prepared_while_the_api_server_is_asked_is_not_swept(ledger, record):
    def prepare_meanwhile(collector):
        collector.note_prepared([record], [record])
        return ClaimState.UNALLOCATED

    assert not await sweep_releases(ledger, PodState.ABSENT, {}, prepare_meanwhile)


@pytest.mark.parametrize(
    ("state", "expected"),
    [(PodState.RUNNING, ("new", "pod-uid")), (PodState.UNKNOWN, ("new", "pod-uid")), (PodState.ABSENT, ("new",))],
)
def test_pod_that_lost_its_reservation_stays_on_record_while_it_may_run(ledger, record, state, expected):
    update_pod_uids(ledger, pods_in(state), record, ["new"])
    assert record.pod_uids == expected


async def test_unprepare_releases_nothing_while_a_pod_of_the_claim_runs(ledger):
    lifecycle = mock.AsyncMock()
    claim_pods = ClaimPods(ledger, pods_in(PodState.RUNNING), checkpoint_with({}), Timing())
    unused = dict.fromkeys(["driver", "node", "api", "admission", "usage", "inventory", "params", "cdi_files"])
    preparer = ClaimPreparer(
        lifecycle=lifecycle,
        ledger=ledger,
        collector=SimpleNamespace(claim_pods=claim_pods),
        timing=Timing(),
        check_attachable=None,
        **unused,
    )
    with pytest.raises(Failure, match="pod-uid"):
        await preparer.unprepare(CLAIM, time.monotonic())
    lifecycle.release.assert_not_called()

    claim_pods.pods = pods_in(PodState.ABSENT)
    await preparer.unprepare(CLAIM, time.monotonic())
    lifecycle.release.assert_awaited_once()
