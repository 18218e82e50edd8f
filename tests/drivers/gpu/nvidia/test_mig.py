"""MIG through the real agent and the real nvidia-ml-py, on the simulated node and the fake library."""

import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest

from dev.harness.fake_nvml import RESET, FakeNvml
from dev.harness.fake_nvml.mig import A100, FakeMig, Instance
from devlet.drivers.gpu.nvidia import library
from devlet.drivers.gpu.nvidia.mig_profiles import Profile, profile_name
from devlet.sim import Unschedulable
from devlet.testing import PodFailure

pytestmark = pytest.mark.devlet_node(gates=True)

NAME = "gpu.example.com"
OFF, ON = (False, False), (True, True)
APIS = pytest.mark.parametrize("api", ["limit", "claim"])
RESCAN_SECONDS = 310


class Rig:
    def __init__(self, node):
        self.node = node
        self.fake = FakeNvml(node.path("/"))
        node.write("/proc/devices", "Character devices:\n195 nvidia\n510 nvidia-uvm\n511 nvidia-caps\n")

    def h100(self, on=False, **values):
        return FakeMig(self.fake.add_gpu(**values), on=on)

    def a100(self, on=True):
        return self.h100(on, **A100)

    def start(self, mig="on-demand", **keys):
        self.node.start("gpu", {"name": NAME, "nvidia": {"mig": mig}, **keys})

    def create(self, resource, api="claim"):
        if api == "limit":
            return self.node.create_pod(limits={f"{NAME}/{resource}": 1})
        return self.node.create_pod(claims=[self.node.claim(resource)])

    def run(self, resource, api="claim"):
        pod = self.create(resource, api)
        pod.start()
        return pod

    def offered(self):
        """The untainted devices in the slices, by ID."""
        devices = (each for each in self.node.published().values() if not each.get("taints"))
        return {each["attributes"]["id"]["string"]: each for each in devices}

    def profiles(self):
        return Counter(each["attributes"]["profile"]["string"] for each in self.offered().values())

    def journals(self):
        return list(self.node.path("/var/lib/kubelet/plugins").glob("*/data/mig-*"))

    def reboot(self, mig):
        """The agent stays down. The simulator empties /proc, where NVIDIA's driver then lists its files again."""
        files = [self.node.path("/proc/devices"), *self.node.path("/proc/driver").rglob("*")]
        texts = {f"/{file.relative_to(self.node.path('/'))}": file.read_text() for file in files if file.is_file()}
        self.node.crash_agent()
        mig.reboot()
        with pytest.raises(PodFailure):
            self.node.reboot()
        for path, text in texts.items():
            self.node.write(path, text)

    def crash_during(self, action, mig):
        """Crash the agent while `action` is inside the library. Its thread then gets an error, and changes nothing."""
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(action)
            try:
                while not (mig.has_stopped or done.done()):
                    threading.Event().wait(0.005)
                assert mig.has_stopped
                self.node.crash_agent()
            finally:
                mig.thaw()
            with contextlib.suppress(PodFailure):
                done.result()


def end_nvml_threads():
    for thread in threading.enumerate():
        while thread.name.startswith("NVML") and thread.is_alive():
            library.reinitialise()
            thread.join(0.01)


@pytest.fixture(autouse=True)
def own_library(monkeypatch):
    """An agent that has crashed in this process still waits for XIDs, and keeps its test's library in use."""
    monkeypatch.setattr(library, "YIELD_SECONDS", 0.05)
    end_nvml_threads()
    yield
    end_nvml_threads()


@pytest.fixture
def rig(devlet_node):
    return Rig(devlet_node)


def capabilities(pod):
    return {path for path in pod.device_nodes if "nvidia-caps" in path}


@pytest.mark.parametrize(
    ("gpu_mib", "mib", "slices", "suffix", "part", "name"),
    [
        (40960, 4864, 1, "", None, "1g.5gb"),
        (40960, 19968, 3, "", 3, "3g.20gb"),
        (40960, 19968, 3, "", 1, "1c.3g.20gb"),
        (81559, 9984, 1, "+me", None, "1g.10gb+me"),
        (95830, 11008, 1, "", None, "1g.12gb"),
        (143771, 71424, 3, "", None, "3g.71gb"),
        (24576, 5952, 1, "", None, "1g.6gb"),
    ],
)
def test_profile_has_the_name_that_nvidia_gives_it(gpu_mib, mib, slices, suffix, part, name):
    assert profile_name(Profile(0, slices, suffix, {"memory": mib << 20}, 1), gpu_mib << 20, part) == name


# MIG devices that exist


def test_existing_devices_take_the_place_of_their_gpu(rig):
    mig, plain = rig.a100(), rig.h100()
    small, split, _ = mig.create(20, 0), mig.create(9, 4, (1, 2)), mig.create(14, 2, ())
    rig.start("existing")

    offered = rig.offered()
    assert {id: each["attributes"]["profile"]["string"] for id, each in offered.items()} == {
        mig.uuid(small): "1g.5gb+me",
        mig.uuid(split, 0): "1c.3g.20gb",
        mig.uuid(split, 1): "2c.3g.20gb",
        plain.gpu.uuid: "none",
    }
    device = offered[mig.uuid(split, 1)]
    assert device["attributes"]["parentUUID"] == {"string": mig.gpu.uuid}
    assert {name: device["capacity"][name]["value"] for name in ("memory", "multiprocessors", "decoders")} == {
        "memory": "19968Mi",
        "multiprocessors": "28",
        "decoders": "2",
    }


def test_existing_devices_are_held_through_both_apis_and_outlast_their_pods(rig):
    mig = rig.a100(on=True)
    id = mig.create(9, 4, (1, 1))
    before = mig.instances
    rig.start("existing")

    pods = [rig.run("gpu", "claim"), rig.run("gpu", "limit")]

    assert sorted(map(capabilities, pods), key=sorted) == [mig.nodes(id, 0), mig.nodes(id, 1)]
    assert all("/dev/nvidia0" in pod.device_nodes for pod in pods)
    for pod in pods:
        pod.delete()
    assert mig.instances == before


@pytest.mark.parametrize(("setting", "count"), [("ignore", 1), ("existing", 0)])
def test_gpu_in_mig_mode_is_offered_whole_only_if_mig_is_ignored(rig, setting, count):
    rig.a100()
    rig.start(setting)
    assert len(rig.offered()) == count


@pytest.mark.parametrize("setting", ["existing", "on-demand"])
@pytest.mark.parametrize("fault", [lambda gpu: gpu.xid(48, recovery=RESET), lambda gpu: gpu.lose()])
def test_fault_of_the_gpu_marks_all_of_its_parts_until_it_recovers(rig, setting, fault):
    mig, other = rig.a100(), rig.h100()
    mig.create(19, 0), mig.create(9, 4)
    rig.start(setting)
    before = set(rig.offered())
    rig.node.run_pod(claims=[rig.node.claim(selector=f'device.attributes["{NAME}"].id == "{mig.uuid(1)}"')])

    fault(mig.gpu)

    rig.node.wait_until(lambda: all(id.startswith(other.gpu.uuid) for id in rig.offered()), RESCAN_SECONDS)
    assert len(rig.node.published()) == len(before)
    mig.gpu.reset()
    rig.node.wait_until(lambda: set(rig.offered()) == before, RESCAN_SECONDS)


def test_gpu_whose_instances_cannot_be_read_hides_no_other(rig):
    mig, other = rig.a100(), rig.h100()
    mig.create(19, 0)
    mig.gpu.fail(pynvml.NVML_ERROR_NO_PERMISSION, "nvmlDeviceGetGpuInstanceById")
    rig.start("existing")
    assert list(rig.offered()) == [other.gpu.uuid]


# What is offered on demand


def test_a100_in_mig_mode_offers_25_partitions_from_15_counters(rig):
    rig.a100()
    rig.start()
    expected = {"1g.5gb": 7, "1g.5gb+me": 7, "1g.10gb": 4, "2g.10gb": 3, "3g.20gb": 2, "4g.20gb": 1, "7g.40gb": 1}
    assert rig.profiles() == expected
    sets = [each for device in rig.offered().values() for each in device["consumesCounters"]]
    assert len({(each["counterSet"], name) for each in sets for name in each["counters"]}) == 15


@pytest.mark.parametrize(
    ("values", "on", "whole", "parts"),
    [
        ({}, False, 1, 25),
        ({}, True, 1, 25),
        (A100, False, 1, 0),
        ({"virtualization": pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU}, False, 1, 0),
        ({"virtualization": pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU}, True, 0, 0),
        ({"architecture": pynvml.NVML_DEVICE_ARCH_ADA}, False, 1, 0),
    ],
)
def test_only_what_needs_no_reset_is_offered(rig, values, on, whole, parts):
    rig.h100(on, **values)
    rig.start()
    profiles = rig.profiles()
    assert (profiles.pop("none", 0), profiles.total()) == (whole, parts)


@pytest.mark.devlet_node(gates=False)
def test_without_counters_claims_get_the_whole_gpu_or_else_the_smallest_parts(rig):
    rig.h100(), rig.a100()
    rig.start()
    assert rig.profiles() == {"none": 1, "1g.5gb": 7}


@pytest.mark.devlet_node(gates=False)
def test_without_counters_claims_are_offered_only_what_fits_beside_a_limit(rig):
    mig = rig.h100()
    rig.start()
    rig.run("gpu-3g.40gb", "limit")
    assert rig.profiles() == {"1g.10gb": 4}
    for _ in range(4):
        rig.run(None)
    assert sorted(each[:2] for each in mig.instances.values()) == [(9, 4), (19, 0), (19, 1), (19, 2), (19, 3)]


# Making and destroying


@APIS
def test_device_is_made_for_its_pod_and_the_gpu_is_left_as_it_was(rig, api):
    _, mig = rig.h100(), rig.h100(minor=5)
    rig.start(resources={"part": {"profile": "3g.*", "address": mig.gpu.address}})

    first, second = rig.run("part", api), rig.run("part", api)

    assert sorted(mig.instances.values()) == [Instance(9, 0, (3,)), Instance(9, 4, (3,))]
    assert (capabilities(first), capabilities(second)) == (mig.nodes(1), mig.nodes(2))
    assert "/dev/nvidia5" in first.device_nodes
    assert "/dev/nvidia0" not in first.device_nodes
    first.delete()
    assert (list(mig.instances), mig.modes) == ([2], ON)
    second.delete()
    assert (mig.instances, mig.modes, rig.journals()) == ({}, OFF, [])


def test_own_device_is_not_offered_again_by_its_uuid(rig):
    rig.h100()
    rig.start()
    before = rig.offered()
    rig.run("gpu-1g.10gb")
    rig.node.stop_agent()
    rig.node.start_agent()
    assert rig.offered() == before


def test_ampere_stays_in_mig_mode(rig):
    mig = rig.a100()
    rig.start()
    rig.run("gpu-7g.40gb").delete()
    assert (mig.instances, mig.modes) == ({}, ON)


@APIS
def test_whole_gpu_is_taken_out_of_mig_mode_for_its_pod(rig, api):
    mig = rig.h100(on=True)
    rig.start()
    pod = rig.run("gpu", api)
    assert mig.modes == OFF
    pod.delete()
    assert (mig.modes, rig.journals()) == (ON, [])


@pytest.mark.parametrize("first", ["limit", "claim"])
@APIS
def test_overlapping_devices_are_not_given_out_together(rig, first, api):
    rig.h100()
    rig.start()
    holder = rig.run("gpu-4g.40gb", first)
    rig.run("gpu-1g.10gb.me", first).delete()
    for resource in ("gpu", "gpu-7g.80gb"):
        with pytest.raises(Unschedulable):
            rig.create(resource, api)
    holder.delete()
    rig.run("gpu", api)


def test_second_of_two_limits_that_arrive_together_for_overlapping_parts_is_refused(rig):
    mig = rig.h100()
    rig.start()
    first, second = rig.create("gpu-7g.80gb", "limit"), rig.create("gpu-1g.10gb", "limit")
    first.start()
    with pytest.raises(PodFailure):
        second.start()
    assert list(mig.instances.values()) == [Instance(0, 0, (7,))]


def test_profile_with_the_only_media_engines_is_given_out_once(rig):
    rig.a100()
    rig.start()
    rig.run("gpu-1g.5gb.me")
    assert rig.node.healthy(f"{NAME}/gpu-1g.5gb.me") == []


def test_shared_device_lasts_until_its_last_holder_has_gone(rig):
    mig = rig.h100()
    rig.start(resources={"part": {"profile": "4g.*", "shares": 2}})
    first, second = rig.run("part", "limit"), rig.run("part", "claim")
    assert capabilities(first) == capabilities(second) == mig.nodes(1)
    first.delete()
    assert list(mig.instances) == [1]
    second.delete()
    assert mig.instances == {}


def test_mode_that_cannot_be_switched_is_not_left_pending(rig):
    mig = rig.h100(busy=1)
    rig.start()
    pod = rig.create("gpu-1g.10gb")
    with pytest.raises(PodFailure, match="nvidia-smi"):
        pod.start()
    pod.delete()
    assert (mig.modes, rig.journals()) == (OFF, [])


def test_device_that_a_process_still_uses_is_kept_from_the_next_pod(rig):
    mig = rig.h100()
    rig.start()
    pod = rig.run("gpu-7g.80gb", "limit")
    mig.gpu.set(busy1=1)
    pod.delete()
    assert rig.node.healthy(f"{NAME}/gpu") == rig.node.healthy(f"{NAME}/gpu-7g.80gb") == []
    mig.gpu.set(busy1=None)
    rig.node.wait_until(lambda: rig.node.healthy(f"{NAME}/gpu"))
    assert (mig.instances, mig.modes) == ({}, OFF)


def test_pod_can_leave_a_lost_gpu_and_its_instance_goes_when_the_place_is_needed(rig):
    mig = rig.h100()
    rig.start()
    pod = rig.run("gpu-2g.20gb")
    mig.gpu.fail(pynvml.NVML_ERROR_GPU_IS_LOST)
    pod.delete()
    mig.gpu.reset()
    rig.node.advance(RESCAN_SECONDS)
    rig.run("gpu").delete()
    assert (mig.instances, mig.modes, rig.journals()) == ({}, OFF, [])


def test_container_does_not_restart_with_a_device_that_was_destroyed_under_it(rig):
    mig = rig.h100()
    rig.start()
    pod = rig.run("gpu-1g.10gb")
    mig.destroy(1)
    rig.node.advance(RESCAN_SECONDS)
    with pytest.raises(PodFailure, match="destroyed"):
        pod.restart_container()
    pod.delete()
    rig.node.wait_until(lambda: len(rig.offered()) == 26, RESCAN_SECONDS)


@pytest.mark.parametrize("setting", ["existing", "ignore"])
def test_device_is_kept_and_then_destroyed_after_the_setting_has_changed(rig, setting):
    mig = rig.h100()
    rig.start()
    pod = rig.run("gpu-1g.10gb")
    rig.node.stop_agent()
    rig.start(setting)
    assert rig.profiles() == {"1g.10gb": 1}
    pod.restart_container()
    pod.delete()
    assert (mig.instances, mig.modes) == ({}, OFF)
    rig.node.wait_until(lambda: rig.profiles() == {"none": 1})


# Instances that devlet did not make


def test_foreign_instances_are_kept_and_their_slices_and_engines_are_not_offered(rig):
    mig = rig.h100()
    media, _ = mig.create(20, 0), mig.create(9, 4, ())
    before = mig.instances
    rig.start()
    assert rig.profiles() == {"1g.10gb+me": 1, "1g.10gb": 3, "1g.20gb": 1, "2g.20gb": 1}
    assert mig.uuid(media) in rig.offered()
    for resource in ("gpu-2g.20gb", "gpu"):
        rig.run(resource).delete()
    assert (mig.instances, mig.modes) == (before, ON)


@pytest.mark.parametrize("resource", ["gpu", "gpu-7g.80gb"])
def test_foreign_instance_that_appears_after_scheduling_is_neither_given_out_nor_destroyed(rig, resource):
    mig = rig.h100()
    rig.start()
    pod = rig.create(resource)
    mig.create(0, 0)
    with pytest.raises(PodFailure):
        pod.start()
    pod.delete()
    assert (list(mig.instances.values()), mig.modes) == ([Instance(0, 0, (7,))], ON)


def test_foreign_device_in_a_place_that_a_crashed_agent_meant_to_take_is_kept(rig):
    mig = rig.a100()
    rig.start()
    pod = rig.create("gpu-7g.40gb")
    mig.stop_at(0)
    rig.crash_during(pod.start, mig)
    mig.create(0, 0)
    rig.node.start_agent()
    pod.delete()
    assert (list(mig.instances.values()), rig.journals()) == ([Instance(0, 0, (7,))], [])


def test_foreign_device_that_is_like_one_from_before_a_reboot_is_kept(rig):
    mig = rig.a100()
    rig.start()
    pod = rig.run("gpu-7g.40gb")
    rig.node.keep("/usr/lib/*/fake-nvml/*")
    rig.reboot(mig)
    mig.create(0, 0)
    rig.node.start_agent()
    with pytest.raises(PodFailure):
        pod.start()
    pod.delete()
    assert list(mig.instances.values()) == [Instance(0, 0, (7,))]


# Crashes and reboots. A prepare makes three changes and so does a release, with a step before and after each.

STEPS = pytest.mark.parametrize("step", range(6))


def test_reboot_makes_each_device_again_with_its_new_nodes(rig):
    mig = rig.h100()
    rig.start()
    early, pod = rig.run("gpu-1g.10gb"), rig.run("gpu-3g.40gb")
    early.delete()
    assert capabilities(pod) == mig.nodes(2)
    rig.reboot(mig)
    rig.node.start_agent()
    pod.start()
    assert (mig.instances, capabilities(pod)) == ({1: Instance(9, 4, (3,))}, mig.nodes(1))
    pod.delete()
    assert (mig.instances, mig.modes) == ({}, OFF)


@STEPS
def test_prepare_that_crashed_is_finished(rig, step):
    mig = rig.h100()
    rig.start()
    pod = rig.create("gpu-4g.40gb")
    mig.stop_at(step)
    rig.crash_during(pod.start, mig)
    rig.node.start_agent()
    assert len(rig.offered()) == 26
    pod.start()
    assert (mig.instances, capabilities(pod)) == ({1: Instance(5, 0, (4,))}, mig.nodes(1))


@STEPS
@APIS
def test_prepare_that_crashed_is_undone(rig, api, step):
    mig = rig.h100()
    rig.start()
    pod = rig.create("gpu-4g.40gb", api)
    mig.stop_at(step)
    rig.crash_during(pod.start, mig)
    rig.node.start_agent()
    pod.delete()
    rig.node.wait_until(lambda: rig.node.healthy(f"{NAME}/gpu"))
    assert (mig.instances, mig.modes, rig.journals()) == ({}, OFF, [])


@STEPS
@APIS
def test_release_that_crashed_is_finished(rig, api, step):
    mig = rig.h100()
    rig.start()
    pod = rig.run("gpu-4g.40gb", api)
    mig.stop_at(step)
    rig.crash_during(pod.delete, mig)
    rig.node.start_agent()
    rig.node.wait_until(lambda: rig.node.healthy(f"{NAME}/gpu"))
    assert (mig.instances, mig.modes, rig.journals()) == ({}, OFF, [])
