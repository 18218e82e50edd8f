"""The benchmark still runs. No speed is asserted."""

import pytest

from dev.bench.__main__ import run
from dev.bench.rig import Rig


@pytest.mark.slow
def test_bench_compares_devlet_with_the_floor(cluster, capsys):
    status = run(Rig(cluster, scale=0.01), ["plug", "prepare", "imports", "profile"])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    _, results, imports, profile = printed.out.split("\n\n")
    plug, prepare = results.splitlines()[-2:]
    assert "prometheus-client" in imports and "`Inventory`" in profile
    assert plug.startswith("| Device plugged in")
    assert "floor: " in prepare and prepare.endswith("| no peer |")
