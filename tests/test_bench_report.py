"""How the benchmark judges a figure against the peers."""

import pytest

from dev.bench.report import TOGETHER, Row
from dev.bench.rig import DEVLET, DP_PEER, DRA_PEER, FLOOR


@pytest.mark.parametrize(
    ("others", "of_peer", "judged"),
    [
        ({DP_PEER: [1000, 4000, 5000]}, 0.01, ["1/200", "goal = 40.0 ms", "met"]),
        ({DP_PEER: [1000]}, 0.01, ["1/50", "goal = 10.0 ms", "**missed**"]),
        ({DP_PEER: [40], DRA_PEER: [10], FLOOR: [1]}, 1, ["2.00", "goal = 10.0 ms", "**missed**"]),
        ({DP_PEER: [15], DRA_PEER: [10], TOGETHER: [25]}, 1, ["0.80", "goal = 25.0 ms", "met"]),
        ({FLOOR: [40]}, 1, ["", "goal", "no peer"]),
    ],
)
def test_ratio_target_and_result(others, of_peer, judged):
    assert Row("A time", "ms", {DEVLET: [20], **others}, basis="goal", of_peer=of_peer).cells()[-3:] == judged
