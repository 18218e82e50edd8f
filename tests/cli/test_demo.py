import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from devlet import Edits, Rejected
from devlet.cli import demo
from devlet.model.errors import Failure


def cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def test_demo_shows_the_life_cycle_quickly_and_leaves_nothing_behind(tmp_path):
    before = cpu_seconds()
    # A real cluster's settings in the environment must not reach the simulated node.
    env = os.environ | {"TMPDIR": str(tmp_path), "KUBECONFIG": str(tmp_path / "absent"), "NODE_NAME": "other"}
    result = subprocess.run([sys.executable, "-m", "devlet", "demo"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    # The clock would measure a crowded test machine. The demo never sleeps: it only waits for conditions.
    assert cpu_seconds() - before < 10
    _, published, limit, claim, restart, release, gpu, _ = result.stdout.split("\n\n")
    assert "fpga.example.com/board: fpga0, fpga1, fpga2" in published
    assert "fpga2 (large)" in published
    assert "/dev/fpga2, FPGA_BITSTREAM=idle" in limit
    assert limit.endswith(" fpga0, fpga1")
    assert "/dev/fpga1, FPGA_BITSTREAM=fft" in claim
    assert "by-limit: Running, by-claim: Running" in restart
    assert "fpga0: blank, fpga1: fft, fpga2: idle" in restart
    assert "fpga0: blank, fpga1: blank, fpga2: blank" in release
    assert "1 before, 0 now" in release
    assert gpu.count("/dev/dri/renderD128, /dev/kfd") == 2
    assert "as 24Gi" in gpu
    assert " 1 of 4 shares" in gpu  # The claim's 24Gi takes the memory of two even shares.
    assert not list(tmp_path.iterdir())


def test_readme_quotes_whole_steps_of_the_demos_output(capsys):
    [quoted] = re.findall(r"```text\n(.*?)\n```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)
    demo.demo()
    quoted_steps = quoted.split("\n\n")
    assert [step for step in capsys.readouterr().out.split("\n\n") if step in quoted_steps] == quoted_steps


def test_demo_shows_what_the_driver_really_did(monkeypatch, capsys):
    monkeypatch.setattr(demo.Fpga, "prepare", lambda *_: Edits(env={"CHANGED": "yes"}))
    demo.demo()
    shown = capsys.readouterr().out
    assert shown.count("CHANGED=yes") == 2
    assert "FPGA_BITSTREAM" not in shown


def test_demo_fails_if_a_pod_does(monkeypatch):
    def prepare(*_):
        raise Rejected("the board is on fire")

    monkeypatch.setattr(demo.Fpga, "prepare", prepare)
    with pytest.raises(Failure, match="the board is on fire"):
        demo.demo()
