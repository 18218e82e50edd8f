import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import devlet
from devlet.plugins.dra.devices import slot_names
from devlet.plugins.dra.slices.inputs import Features, ShareUsage, SliceInputs
from devlet.plugins.dra.slices.offers import OfferBuilder
from devlet.plugins.dra.slices.plan import DEVICES_PER_SLICE, Bundle, Pool, plan_slices

POOL = Pool("gpu.example.com", "node-1", "uid")


def bundles(devices, withheld=(), counters=None):
    inputs = SliceInputs(usage={device.id: ShareUsage(uncounted=1) for device in withheld})
    return OfferBuilder(POOL.driver, inputs, Features(counters=counters)).build(devices).bundles


def apply(published, wanted):
    plan = plan_slices(POOL, wanted, published)
    for slice in plan.delete:
        del published[slice["metadata"]["name"]]
    for slice in plan.write:
        published[slice["metadata"]["name"]] = slice
        names = [device["name"] for each in published.values() for device in each["spec"]["devices"]]
        assert len(names) == len(set(names)), "a name was in two slices on the way"
    return plan


def device(number, counters):
    consumes = {devlet.Counter(f"whole-{number // 5}", name, 5): 1 for name in "abc"} if counters and number % 5 else {}
    return devlet.Device(f"d{number}", "gpu", consumes=consumes)


@pytest.mark.parametrize("counters", [None, "with devices", "apart"])
@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200), st.integers(2, 9)), min_size=1, max_size=6))
@example([(0, 72, 9), (0, 72, 2), (1, 9, 2)])
def test_any_series_of_inventories_ends_as_a_complete_pool_that_needs_no_more_writes(counters, inventories):
    published = {}
    for first, count, every in inventories:
        devices = [device(n, counters) for n in range(first, first + count)]
        wanted = bundles(devices, devices[::every], counters)
        apply(published, wanted)

        specs = [slice["spec"] for slice in published.values()]
        offered = {device.id for device in devices} - {device.id for device in devices[::every]}
        assert {d["name"] for spec in specs for d in spec["devices"]} == offered
        for spec in specs:
            assert spec["pool"] == {**specs[0]["pool"], "resourceSliceCount": len(specs)}
            assert len(spec["devices"]) <= DEVICES_PER_SLICE
            own = spec.get("sharedCounters", [])
            if counters == "apart":
                assert len(own) <= (0 if spec["devices"] else 8)
            else:
                assert sum(len(each["counters"]) for each in own) <= 32
                named = {used["counterSet"] for d in spec["devices"] for used in d.get("consumesCounters", ())}
                assert named <= {each["name"] for each in own}
        again = apply(published, wanted)
        assert (again.write, again.delete) == ([], [])


def test_quantity_that_the_server_respelled_is_no_change():
    def wanted(amount):
        return bundles([devlet.Device("d", "gpu", capacity={"memory": amount})])

    published = {}
    apply(published, wanted("1Gi"))
    assert apply(published, wanted("1024Mi")).write == []
    assert len(apply(published, wanted("1e9")).write) == 1


def test_share_that_the_scheduler_does_not_count_withdraws_a_free_slot_and_never_a_claimed_one():
    shared = devlet.Device("d", "gpu", shares=3)
    first, _, last = slot_names(shared)
    inputs = SliceInputs(usage={"d": ShareUsage(uncounted=1, claimed_names=frozenset([last]))})

    offer = OfferBuilder(POOL.driver, inputs, Features()).build([shared])

    assert [name for bundle in offer.bundles for name, entry in bundle.entries.items() if entry] == [first, last]


def test_another_plugins_slices_for_the_same_driver_are_replaced():
    wanted = [Bundle({"d": {"name": "d"}})]
    old = POOL.slice(0, wanted, generation=7, count=1)
    old["metadata"]["name"] = "node-1-gpu.example.com-x7k2p"

    plan = apply({old["metadata"]["name"]: old}, wanted)

    assert plan.delete == [old]
    assert [slice["spec"]["pool"]["generation"] for slice in plan.write] == [8]
