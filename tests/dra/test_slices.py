from hypothesis import given, settings
from hypothesis import strategies as st

import devlet
from devlet.dra.slices import DEVICES_PER_SLICE, Pool, entries, plan_slices

POOL = Pool("gpu.example.com", "node-1", "uid")


def apply(published, wanted):
    plan = plan_slices(POOL, wanted, published)
    for slice in plan.delete:
        del published[slice["metadata"]["name"]]
    for slice in plan.write:
        published[slice["metadata"]["name"]] = slice
        names = [device["name"] for each in published.values() for device in each["spec"]["devices"]]
        assert len(names) == len(set(names)), "a name was in two slices on the way"
    return plan


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 200), st.integers(2, 9)), min_size=1, max_size=6))
def test_any_series_of_inventories_ends_as_a_complete_pool_that_needs_no_more_writes(inventories):
    published = {}
    for first, count, every in inventories:
        devices = [devlet.Device(f"d{n}", "gpu") for n in range(first, first + count)]
        wanted = entries(devices, (), {device.id: 1 for device in devices[::every]}, ())
        apply(published, wanted)

        specs = [slice["spec"] for slice in published.values()]
        assert {d["name"] for spec in specs for d in spec["devices"]} == {name for name in wanted if wanted[name]}
        assert all(spec["pool"] == {**specs[0]["pool"], "resourceSliceCount": len(specs)} for spec in specs)
        assert all(len(spec["devices"]) <= DEVICES_PER_SLICE for spec in specs)
        again = apply(published, wanted)
        assert (again.write, again.delete) == ([], [])


def test_quantity_that_the_server_respelled_is_no_change():
    def wanted(amount):
        return entries([devlet.Device("d", "gpu", capacity={"memory": amount})], (), {}, ())

    published = {}
    apply(published, wanted("1Gi"))
    assert apply(published, wanted("1024Mi")).write == []
    assert len(apply(published, wanted("1e9")).write) == 1


def test_another_plugins_slices_for_the_same_driver_are_replaced():
    old = POOL.slice(0, [{"name": "d"}], generation=7, count=1)
    old["metadata"]["name"] = "node-1-gpu.example.com-x7k2p"

    plan = apply({old["metadata"]["name"]: old}, {"d": {"name": "d"}})

    assert plan.delete == [old]
    assert [slice["spec"]["pool"]["generation"] for slice in plan.write] == [8]
