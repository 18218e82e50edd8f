import asyncio

import pytest

from devlet.model.errors import Failure
from tests.boards import board
from tests.core.wiring import claim, pod, within


async def admit(core, *wanted, seconds=0):
    return await core.admission.admit(wanted, within(seconds), wait_if_held=False)


async def reserve(core, wanted):
    """The claim waits for a moment, which leaves its devices reserved."""
    with pytest.raises(Failure):
        await core.admission.admit([wanted], within(0.2), wait_if_held=True)
    assert wanted.id in core.ledger.reserved


async def test_reserved_device_goes_to_its_claim_and_not_to_a_device_plugin_pod(start_core):
    core = await start_core(board("b0"))
    [holder] = await admit(core, pod("first", "b0"))
    await reserve(core, claim("next", "b0"))
    core.ledger.drop(holder)

    with pytest.raises(Failure, match="default/next"):
        await admit(core, pod("late", "b0"))
    await admit(core, claim("next", "b0"))

    assert (list(core.ledger.records), core.ledger.reserved) == (["next"], {})


async def test_quarantined_device_is_refused_even_if_the_kubelet_asks_for_it(start_core):
    core = await start_core(board("b0"))
    core.ledger.quarantine("b0", "it smells").result()

    with pytest.raises(Failure, match="it smells"):
        await admit(core, pod("a", "b0"))


async def test_record_that_is_being_released_is_replaced_and_never_revived(start_core):
    core = await start_core(board("b0"))
    [old] = await admit(core, claim("a", "b0"))
    old.releasing = True
    again = asyncio.create_task(admit(core, claim("a", "b0"), seconds=10))
    await core.admission.contended.wait(0, 1)

    core.ledger.drop(old)
    core.usage.changed.notify()

    assert [record.releasing for record in await again] == [False]


async def test_prepare_that_has_begun_may_hide_its_own_device(start_core):
    core = await start_core(board("b0"))
    [record] = await admit(core, claim("a", "b0"))
    core.driver.devices = []
    await core.inventory.refresh()
    with pytest.raises(Failure, match="b0"):
        await admit(core, claim("a", "b0"))

    record.begun_boot = core.ledger.boot

    assert await admit(core, claim("a", "b0")) == [record]


async def test_lasting_conflict_is_reported_in_place_of_a_transient_one(start_core):
    core = await start_core(board("b0"), board("b1"))
    leaving, _ = await admit(core, claim("leaving", "b0"), claim("staying", "b1"))
    leaving.releasing = True

    with pytest.raises(Failure, match="default/staying"):
        await admit(core, pod("both", "b0", "b1"))


async def test_grant_is_seen_at_once_by_another_driver_with_the_same_hardware(start_core):
    one, other = [await start_core(board(id, occupies=["pci/1"])) for id in ("b0", "c0")]
    await admit(one, claim("first", "b0"))

    with pytest.raises(Failure, match="default/first"):
        await admit(other, pod("second", "c0"))


async def test_claims_of_two_drivers_that_wait_for_the_same_hardware_do_not_wait_for_each_other(start_core):
    one, other = [await start_core(board(id, occupies=["pci/1"])) for id in ("b0", "c0")]
    [holder] = await admit(one, pod("holder", "b0"))
    await reserve(one, claim("mine", "b0"))
    one.ledger.drop(holder)
    one.ownership.publish()

    with pytest.raises(Failure, match="default/mine"):
        await admit(other, pod("late", "c0"))
    assert await admit(other, claim("theirs", "c0"))
