import pytest

import devlet
from devlet.core.snapshot import examine
from tests.boards import board


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (board("b0"), "another device"),
        (board("b1", slot_ids=["b0"]), "slot id"),
        (board("b1", resource="no/slash"), "no/slash"),
        (board("b1", shares=0), "shares"),
        (board("b1", data={1, 2}), "JSON"),
        (board("b1", edits=devlet.Edits(device_nodes=["dev/x"])), "dev/x"),
        (board("b" * 1000, shares=10_000), "4 MiB"),
        ("b1", "devlet.Device"),
    ],
)
def test_bad_device_is_skipped_by_name_and_hides_no_other(bad, reason):
    snapshot = examine([board("b0"), bad, board("b2")])
    assert list(snapshot.devices) == ["b0", "b2"]
    assert reason in snapshot.skipped[0].reason


def test_bad_attribute_is_left_out_and_its_device_stays():
    snapshot = examine([board("b0", attributes={"model": "a", "bad-name": 1})])
    assert snapshot.devices["b0"].attributes == {"model": "a"}
    assert all(name in snapshot.warnings[0] for name in ("b0", "bad-name"))
