import contextlib
import os
import time

import pytest

from devlet.kubelet.pods import Pods
from devlet.testing import Container

FORKED, EXECUTED = 0x400140, 0x400100


@pytest.mark.parametrize("cgroups", ["flat", "systemd"])
@pytest.mark.parametrize(
    ("name", "flags", "age", "runs"),
    [
        pytest.param("runc:[2:INIT]", FORKED, 9, False, id="left behind"),
        pytest.param("runc:[2:INIT]", FORKED, 0, True, id="starting"),
        pytest.param("runc:[2:INIT]", EXECUTED, 9, True, id="a container that took the name"),
        pytest.param("a) S (runc:[", FORKED, 9, True, id="a container's child"),
    ],
)
async def test_runc_that_never_became_the_container_is_no_sign_of_life(node, cgroups, name, flags, age, runs):
    node.machine.cgroups = cgroups
    pod = await node.run_pod(containers=[Container("main")])
    pid = pod.pids["main"]
    began = int((time.clock_gettime(time.CLOCK_BOOTTIME) - age) * os.sysconf("SC_CLK_TCK"))
    node.machine.write(f"/proc/{pid}/stat", f"{pid} ({name}) S 1 1 1 0 -1 {flags} 0 0 0 0 0 0 0 0 20 0 6 0 {began} 0\n")

    with contextlib.closing(Pods(node.machine.root, node.machine.kubelet_dir)) as pods:
        assert await pods.running([pod.uid]) == ({pod.uid} if runs else set())
