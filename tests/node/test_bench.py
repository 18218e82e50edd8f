"""The benchmark still runs. No speed is asserted."""

import sys

import pytest

from dev.bench.__main__ import run
from dev.bench.rig import Rig


@pytest.fixture
def peer(driver, config):
    path = config({"type": "mock", "name": driver, "resources": {"card": {"count": 1}}})
    return driver, [sys.executable, "-m", "devlet", "run", "--api=dra", f"--config={path}"]


@pytest.mark.slow
def test_bench_compares_devlet_with_the_floor_and_a_peer(cluster, peer, capsys):
    status = run(Rig(cluster, dra_peers=[peer], scale=0.01), ["plug", "prepare"])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    plug, prepare = printed.out.splitlines()[-2:]
    assert plug.startswith("| Device plugged in")
    assert "floor: " in prepare and f"{peer[0]}: " in prepare
