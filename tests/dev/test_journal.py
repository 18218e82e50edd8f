import pytest

from dev.soak import journal
from dev.soak.plan import FAULTS, plan
from dev.soak.rig import APIS

USE = "prepare a, prepared a, start one"


def lines(text):
    return [journal.Line(index, *line.split(), "lock-0") for index, line in enumerate(text.split(", "))]


def test_hooks_that_repeat_after_a_crash_are_no_finding():
    found = lines(f"prepare a, {USE}, start one, end one, release a, released a, release a, released a")
    found += lines("prepare b, prepared b, start two, release b, released b")

    assert (journal.held_twice(found), journal.unreleased(found)) == ([], [])


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (f"{USE}, clash two", "two found it locked"),
        (f"{USE}, end one, start two", "two started with no release since one"),
        (f"{USE}, prepare b", "b began its prepare while a had it"),
        (f"{USE}, release a, prepare b", "b began its prepare while a had it"),
        (f"{USE}, release b", "b began its release while a had it"),
        (f"{USE}, release a, released a, start one", "one started while it was not prepared"),
    ],
)
def test_device_that_changes_hands_out_of_order_is_held_twice(text, finding):
    [found] = journal.held_twice(lines(text))

    assert found.endswith(finding)


def test_release_that_did_not_finish_does_not_count():
    assert journal.unreleased(lines("prepare a, release a")) == ["lock-0: a"]


@pytest.mark.parametrize(("pods", "faults"), [(500, 100), (11, 5), (10, 5)])
def test_seed_decides_a_plan_with_every_kind_of_fault(pods, faults):
    for seed in range(20):
        steps = plan(seed, pods, faults, APIS, entries=2)

        assert steps == plan(seed, pods, faults, APIS, entries=2)
        assert sorted(step.fault for step in steps if step.fault) == sorted(FAULTS * (faults // len(FAULTS)))
