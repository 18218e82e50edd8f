"""The script that the runtime runs on the host, as root, with text that a pod's author has chosen."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from devlet.core.record import DraDetails, Record
from devlet.core.start_gate import ContainerStartGate
from devlet.model.allocation import Claim
from devlet.platform.root import HostRoot

OURS, OTHER = "a" * 64, "b" * 64
KEY = "io.kubernetes.cri.sandbox-id"
HOSTILE = "$(touch hit) `touch hit` '; touch hit; ' \\c %s * [a-z]"
RECORD = Record(id="claim.net", api="dra", slots={}, dra=DraDetails(claim=Claim("default", HOSTILE, "uid")))


@pytest.fixture
def gate(tmp_path):
    return ContainerStartGate(HostRoot(Path("/")), f"{tmp_path}/odd *[name] $HOME")


@pytest.fixture(params=sorted({str(Path(path).resolve()) for path in map(shutil.which, ("sh", "bash")) if path}))
def start(request, gate, tmp_path):
    hook = gate.hook(RECORD)

    def started(annotations, seconds=0, separators=(",", ":")):
        (state := tmp_path / "state").write_text(json.dumps({"annotations": annotations}, separators=separators))
        argv = [*hook.argv[:-2], str(seconds), hook.argv[-1]]
        with state.open() as stdin:
            places = {"executable": request.param, "cwd": tmp_path, "env": hook.env, "stdin": stdin}
            return subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, **places)

    yield started
    assert not (tmp_path / "hit").exists()


def passes(process):
    said = process.communicate(timeout=20)[1]
    refusal = f"claim default/{HOSTILE} is not attached to this pod; 'devlet status' on the node says why\n"
    assert (process.returncode, said) in [(0, ""), (1, refusal)]
    return not process.returncode


def test_only_the_marker_of_its_own_sandbox_lets_a_container_pass(gate, start):
    assert not passes(start({KEY: "*"}))
    gate.open(RECORD, OTHER)
    for name, text in [
        ("io.kubernetes.cri.sandbox-name", OTHER),
        ("note", f'"{KEY}":"{OTHER}"'),
        (f"x{KEY}", OTHER),
        ("note", HOSTILE + "\n\0" + "x" * 250_000),
    ]:
        assert not passes(start({KEY: OURS, name: text}))
    assert not any(passes(start({KEY: id})) for id in (OTHER[:12], f"{OTHER}b", "*", "", "..", HOSTILE))

    gate.open(RECORD, OURS)
    assert passes(start({"note": HOSTILE, KEY: OURS}))
    assert passes(start({"io.kubernetes.cri-o.SandboxID": OURS}, separators=(", ", ": ")))
    gate.close(RECORD, OURS)
    assert not passes(start({KEY: OURS}))


@pytest.mark.parametrize("is_attached", [True, False], ids=["attached", "released"])
def test_wait_ends_with_the_attach_or_the_release(gate, start, is_attached):
    waiting = start({KEY: OURS}, seconds=100)
    with pytest.raises(subprocess.TimeoutExpired):
        waiting.wait(0.05)
    gate.open(RECORD, OURS) if is_attached else gate.remove(RECORD.id)
    assert passes(waiting) == is_attached
