from unittest import mock

import pytest

from devlet.core import ownership
from devlet.core.holds import Hold
from tests.boards import board
from tests.core.wiring import pod, within


async def test_published_hold_follows_its_pod_and_its_devices_hardware(start_core):
    core, watcher = await start_core(board("b0", occupies=["usb/1-1"])), await start_core()

    def published():
        core.ownership.publish()
        watcher.summaries.read()
        [[hold]] = watcher.summaries.others.values()
        return hold.pod_uids, hold.occupies

    [record] = await core.admission.admit([pod("a", "b0")], within(0), wait_if_held=False)
    assert published() == ((), ("usb/1-1",))

    record.pod_uids = ("uid",)
    assert published() == (("uid",), ("usb/1-1",))

    core.driver.devices = [board("b0", occupies=["usb/1-2"])]
    await core.inventory.refresh()
    assert published() == (("uid",), ("usb/1-2",))

    core.driver.devices = []
    await core.inventory.refresh()
    assert published() == (("uid",), ("usb/1-1",))


@pytest.mark.parametrize("holders", [2, 20])
async def test_one_more_grant_does_not_work_out_the_other_holds_again(start_core, holders):
    core = await start_core(*(board(f"b{n}", occupies=[f"pci/{n}"]) for n in range(holders + 1)))
    await core.admission.admit([pod(f"p{n}", f"b{n}") for n in range(holders)], within(0), wait_if_held=False)
    core.ownership.publish()

    with mock.patch.object(ownership, "Hold", side_effect=Hold) as made:
        await core.admission.admit([pod("last", f"b{holders}")], within(0), wait_if_held=False)

    assert made.call_count == 1
