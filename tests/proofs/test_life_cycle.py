"""Guarantees 1 to 4 under any order of events.

To search further: DEVLET_TEST_EXAMPLES=20000 pytest tests/proofs/test_life_cycle.py --hypothesis-seed=7 --timeout=0
"""

import contextlib
import logging
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

import devlet
from tests.proofs import faults
from tests.proofs.machine import Machine

EXAMPLES = os.environ.get("DEVLET_TEST_EXAMPLES")
SEARCH = settings(
    max_examples=int(EXAMPLES or 150),
    stateful_step_count=50,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL, "devlet")


def test_guarantees_hold_in_any_order_of_events():
    run_state_machine_as_test(Machine, settings=SEARCH)


@contextlib.contextmanager
def scripted():
    """Yields the machine, and a way to take one step of it."""
    machine = Machine()

    def step(rule, *arguments):
        rule(*arguments)
        machine.hardware_has_no_complaint()

    try:
        yield machine, step
    finally:
        machine.teardown()


def test_shared_device_that_an_unfinished_release_has_reset_is_readied_for_the_next_holder():
    with scripted() as (machine, step):
        step(machine.prepare, ["s"])
        step(machine.break_or_mend, "release", devlet.NotYet)
        step(machine.end_pod, 0)
        step(machine.prepare, ["s"])
        assert machine.hardware.users("s") == ["claim1-0"]


def test_claim_whose_release_was_cut_short_is_prepared_afresh():
    with scripted() as (machine, step):
        step(machine.prepare, ["a"])
        step(machine.slow_down_or_speed_up, "release")
        step(machine.end_pod, 0)
        step(machine.crash, False)
        step(machine.ask_again, 0)
        assert machine.hardware.users("a") == []
        step(machine.let_a_hook_go, 0)
        assert machine.hardware.users("a") == ["claim0-0"]


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(faults.no_exclusivity_check, "guarantee 1"), (faults.no_write_before_the_hook, "guarantee [1-4]")],
)
def test_search_finds_a_fault_that_is_put_in(fault, complaint):
    with fault(), pytest.raises(AssertionError, match=complaint):
        run_state_machine_as_test(Machine, settings=settings(SEARCH, max_examples=1000, phases=[Phase.generate]))
