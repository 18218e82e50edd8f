"""Which slots are listed as healthy, and which the kubelet is steered to."""

import pytest

from devlet.plugins.deviceplugin.offers import choose, offer
from tests.boards import board

SLOTS = offer([board("a", shares=2), board("b", shares=2)], (), {}, ())


def healthy(slots):
    return [id for id, slot in slots.items() if slot.healthy]


@pytest.mark.parametrize(("held", "expected"), [("a::0", ["a::0", "a::2"]), ("a::2", ["a::1", "a::2"])])
def test_withheld_share_takes_a_free_slot_and_never_a_held_one(held, expected):
    assert healthy(offer([board("a", shares=3)], {held}, {"a": 1}, ())) == expected


def test_device_with_a_fault_or_out_of_service_stays_listed_as_unhealthy():
    slots = offer([board("a", fault="too hot"), board("b"), board("c")], (), {}, {"b"})
    assert (list(slots), healthy(slots)) == (["a", "b", "c"], ["c"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["b", "a"]),
        ({"advice": ["a"]}, ["a", "b"]),
        ({"held": {"b::0"}}, ["a", "b"]),
        ({"pack": True}, ["b", "b"]),
        ({"pack": True, "held": {"a::0"}}, ["a", "a"]),
        ({"fit_together": lambda ids: len(set(ids)) == 1}, ["b", "b"]),
    ],
    ids=["last first", "advice", "least used", "pack", "pack the most used", "devices that exclude each other"],
)
def test_order_of_preference(options, expected):
    chosen = choose(SLOTS, SLOTS, [], 2, **{"held": (), "advice": [], **options})
    assert [SLOTS[id].device for id in chosen] == expected


@pytest.mark.parametrize("pack", [False, True])
def test_free_slot_comes_before_one_that_must_wait_for_a_release(pack):
    assert choose(SLOTS, {"a::1", "b::1"}, [], 1, held={"a::0", "b::1"}, advice=[], pack=pack) == ["a::1"]
