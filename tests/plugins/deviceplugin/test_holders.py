"""The races in releasing a pod's devices. The test plays the node, so it can act in the middle of a List."""

import os
import time
from unittest import mock

import pytest

from devlet.core.timing import Timing
from devlet.kubelet import sockets
from devlet.kubelet.pods import ListedPod, PodState
from devlet.plugins.deviceplugin.holders import HolderTracker, new_record

BOOT = "this boot"
TIMING = Timing(start_grace=0, holder_poll=0, kubelet_settle=5, sweep=60)


class Scene:
    """One pod that has started, and that has no process and is not listed. Unless a test acts, it has stopped."""

    def __init__(self, socket):
        self.socket, self.state, self.listing = socket, PodState.IDLE, {}
        self.during_list = lambda: None
        self.start_kubelet(seconds_ago=30)
        record = self.record = new_record("example.com/board", {"b0": "b0"}, {})
        record.pod, record.pod_uids = "default/web", ("uid",)
        record.device_plugin.started, record.begun_boot, record.prepared_boot = True, BOOT, BOOT
        self.lifecycle, ledger = mock.Mock(), mock.Mock(records={record.id: record}, boot=BOOT)
        checkpoint = mock.Mock(read=list)
        self.tracker = HolderTracker(self.lifecycle, mock.Mock(), mock.Mock(), ledger, self, checkpoint, TIMING)

    def start_kubelet(self, seconds_ago):
        sockets.listen(self.socket).close()
        os.utime(self.socket, (time.time() - seconds_ago,) * 2)

    def answer_a_call(self):
        with self.tracker.answering(self.record.id):
            pass

    async def is_released(self):
        await self.tracker._check_holders()
        return self.lifecycle.begin_release.called

    # The tracker's view of the node's pods.

    def states(self, uids):
        return dict.fromkeys(uids, self.state)

    def has_pod_cgroups(self):
        return True

    async def has_finished(self, pod):
        return False

    async def listed(self):
        self.during_list()
        return self.listing


@pytest.fixture
def scene(tmp_path):
    scene = Scene(tmp_path / "kubelet.sock")
    scene.answer_a_call()
    return scene


async def test_holder_is_not_released_until_the_last_call_about_it_has_been_answered(scene):
    with scene.tracker.answering(scene.record.id):
        scene.answer_a_call()
        assert not await scene.is_released()
    assert await scene.is_released()


async def test_list_is_not_trusted_if_the_kubelet_called_about_the_pod_meanwhile(scene):
    scene.during_list = scene.answer_a_call
    assert not await scene.is_released()


async def test_process_that_starts_during_the_list_keeps_the_device(scene):
    scene.during_list = lambda: setattr(scene, "state", PodState.RUNNING)
    assert not await scene.is_released()


async def test_list_is_not_trusted_if_the_kubelet_restarted_meanwhile(scene):
    scene.during_list = lambda: scene.start_kubelet(seconds_ago=0)
    assert not await scene.is_released()


async def test_failed_list_is_not_taken_for_an_empty_one(scene):
    scene.listing = None
    assert not await scene.is_released()


async def test_pod_of_the_previous_boot_keeps_its_device_until_the_kubelet_has_listed_some_pod(scene):
    scene.record.begun_boot = scene.record.prepared_boot = "the previous boot"
    scene.state = PodState.ABSENT
    scene.start_kubelet(seconds_ago=20)
    assert not await scene.is_released()

    scene.listing = {"default/other": ListedPod(frozenset(), frozenset())}
    assert await scene.is_released()
