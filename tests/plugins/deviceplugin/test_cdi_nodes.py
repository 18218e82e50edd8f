"""With --device-plugin-cdi, an answer names a CDI device in place of its device nodes."""

import errno
import tempfile
from unittest import mock

import pytest

import devlet
from devlet.sim import Container, PodFailure
from tests.boards import ONE, RESOURCE, Boards, board


def camera(id, host_path, **fields):
    return board(id, edits=devlet.Edits(device_nodes=[devlet.DeviceNode(host_path, "/dev/video0")]), **fields)


def opened(container):
    return {path: device.host_path for path, device in container.device_nodes.items()}


def specs(node):
    return list(node.path("/var/run/cdi").glob("*"))


@pytest.fixture
def boards(node):
    for number in range(3):
        node.machine.write(f"/dev/video{number}")
    return Boards([camera("b0", "/dev/video0")])


@pytest.mark.parametrize("before, after", [(True, True), (True, False), (False, True)])
async def test_stored_answer_follows_the_device_after_a_reboot_whatever_the_option_is_then(node, boards, before, after):
    await node.start_agent(boards.entry(), device_plugin_cdi=before)
    pod = await node.run_pod(limits=ONE)
    assert (opened(pod.main), bool(pod.main.cdi_ids)) == ({"/dev/video0": "/dev/video0"}, before)

    await node.stop_agent()
    for spec in specs(node):
        spec.unlink()
    boards.devices = [camera("b0", "/dev/video2")]
    await node.start_agent(boards.entry(), device_plugin_cdi=after)
    await node.restart_container(pod)
    assert opened(pod.main) == {"/dev/video0": "/dev/video2"}

    await node.delete_pod(pod)
    await node.until(lambda: not specs(node))


async def test_init_container_gets_only_its_own_nodes(node, boards):
    boards.devices.append(camera("b1", "/dev/video1"))
    await node.start_agent(boards.entry(), device_plugin_cdi=True)
    init, main = Container("init", limits=ONE), Container("main", limits={RESOURCE: 2})
    pod = await node.run_pod(init_containers=[init], containers=[main])
    assert [len(opened(pod.given[name])) for name in ("init", "main")] == [1, 2]


async def test_clash_between_two_resources_is_still_refused(node, boards):
    boards.devices.append(camera("b1", "/dev/video1", resource="other"))
    await node.start_agent(boards.entry(), device_plugin_cdi=True)
    with pytest.raises(PodFailure, match="/dev/video0"):
        await node.run_pod(limits={**ONE, RESOURCE.replace("board", "other"): 1})


async def test_devices_stay_withheld_while_the_cdi_folder_is_unwritable(node, boards):
    running = await node.start_agent(boards.entry(), device_plugin_cdi=True)
    create, refusals = tempfile.TemporaryFile, []

    def unless_in_cdi_folder(dir):
        if dir.name == "cdi":
            refusals.append(dir)
            raise OSError(errno.EROFS, "Read-only file system")
        return create(dir=dir)

    with mock.patch("tempfile.TemporaryFile", unless_in_cdi_folder):
        running.agent.runtimes[0].core.usage.withholding.note_disk("Read-only file system")
        await node.until(lambda: len(refusals) > 1 and not node.healthy(RESOURCE))
    await node.until(lambda: node.healthy(RESOURCE))
