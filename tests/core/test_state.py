import copy

import pytest

from devlet.core.state import STATE_BYTES_LIMIT, durable_state


def test_every_change_at_any_depth_is_written():
    stored, written = {"old": {"list": [1]}}, []
    state = durable_state(stored, written.append)

    state["old"]["list"].append(2)
    state.setdefault("drivers", {})["a"] = "nvme"
    del state["old"]

    assert written[0] == {"old": {"list": [1, 2]}}
    assert written[-2:] == [{"old": {"list": [1, 2]}, "drivers": {"a": "nvme"}}, {"drivers": {"a": "nvme"}}]
    assert stored == {"old": {"list": [1]}}


def test_copy_is_a_plain_value():
    written = []
    copy.deepcopy(durable_state({"a": [1]}, written.append))["a"].append(2)
    assert written == []


@pytest.mark.parametrize("value", [{1}, float("nan"), "x" * STATE_BYTES_LIMIT], ids=["set", "nan", "large"])
def test_what_cannot_be_stored_is_refused_at_its_assignment(value):
    written = []
    with pytest.raises((TypeError, ValueError), match=r"allocation\.state"):
        durable_state({}, written.append)["key"] = value
    assert written == []
