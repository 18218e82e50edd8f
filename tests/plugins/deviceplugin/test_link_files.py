"""A node with a `mode` is a copy in the agent's folder. FIFOs stand for device nodes, as anyone can make those."""

import os
import stat
from unittest import mock

import pytest

import devlet
from devlet.model.checks import edits_problems
from devlet.sim import PodFailure
from tests.boards import ONE, Boards, board


def stick(path="/dev/stick", mode=0o666, **edits):
    return board("b0", edits=devlet.Edits(device_nodes=[devlet.DeviceNode(path, "/dev/in", mode=mode)], **edits))


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def original(node):
    os.mkfifo(node.path("/dev/stick"), 0o600)
    yield node.path("/dev/stick")
    assert mode_of(node.path("/dev/stick")) == 0o600


@pytest.mark.parametrize("through_cdi", [False, True])
async def test_container_gets_a_private_copy_that_goes_with_the_pod(node, original, through_cdi):
    await node.start_agent(Boards([stick(mode=0o646)]).entry(), device_plugin_cdi=through_cdi)
    pod = await node.run_pod(limits=ONE)

    copy = node.path(pod.main.device_nodes["/dev/in"].host_path)
    assert copy != original
    assert (copy.is_fifo(), mode_of(copy), mode_of(copy.parent.parent)) == (True, 0o646, 0o700)
    assert [str(0o646) in spec.read_text() for spec in node.path("/var/run/cdi").glob("*")] == [True] * through_cdi

    await node.delete_pod(pod)
    await node.until(lambda: not copy.exists())


async def test_agent_that_may_not_make_nodes_keeps_the_pod_waiting_until_it_may(node):
    await node.start_agent(Boards([stick()]).entry())
    pod = node.create_pod(limits=ONE)
    with mock.patch("os.mknod", side_effect=PermissionError(1, "no")), pytest.raises(PodFailure, match="MKNOD"):
        await node.sync_pod(pod)

    await node.sync_pod(pod)

    assert mode_of(node.path(pod.main.device_nodes["/dev/in"].host_path)) == 0o666


async def test_path_that_is_also_mounted_stays_the_hosts_own(node):
    await node.start_agent(Boards([stick(mounts=[devlet.Mount("/dev/stick", "/mnt/stick")])]).entry())
    pod = await node.run_pod(limits=ONE)
    assert pod.main.mounts["/mnt/stick"].host_path == "/dev/stick"


@pytest.mark.parametrize("mode", [666, 0o4666, 0o777, -2, "0666", True])
def test_drivers_mode_must_be_read_and_write_bits(mode):
    [problem] = edits_problems(stick(mode=mode).edits)
    assert "mode" in problem
