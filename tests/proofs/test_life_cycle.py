"""Guarantees 1 to 4 under any order of events.

To search further: DEVLET_TEST_EXAMPLES=20000 pytest tests/proofs/test_life_cycle.py --hypothesis-seed=7 --timeout=0
"""

import logging
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.proofs import faults
from tests.proofs.machine import Machine

EXAMPLES = os.environ.get("DEVLET_TEST_EXAMPLES")
SEARCH = settings(
    max_examples=int(EXAMPLES or 200),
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


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(faults.no_exclusivity_check, "guarantee 1"), (faults.no_write_before_the_hook, "guarantee [1-4]")],
)
def test_search_finds_a_fault_that_is_put_in(fault, complaint):
    with fault(), pytest.raises(AssertionError, match=complaint):
        run_state_machine_as_test(Machine, settings=settings(SEARCH, max_examples=1000, phases=[Phase.generate]))
