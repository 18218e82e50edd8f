"""What the host's cgroups and container links say of a pod, in each layout that a node can have."""

import contextlib
import shutil

import pytest

from devlet.kubelet.pods import Pods, PodState
from devlet.sim import Container

UID, STATIC = "0f3c2a1e-7b1d-4c55-9a40-1d2e3f4a5b6c", "5d41402abc4b2a76b9719d911017c592"
UNDERSCORED = UID.replace("-", "_")


@pytest.fixture
def pods(node):
    with contextlib.closing(Pods(node.machine.root, node.machine.kubelet_dir)) as pods:
        yield pods


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup", "uid"),
    [
        (f"kubepods/pod{UID}", UID),
        (f"kubepods/besteffort/pod{STATIC}", STATIC),
        (f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UNDERSCORED}.slice", UID),
        (f"kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{UNDERSCORED}.slice", UID),
        (f"kubepods/pod{'1' * 32}/{'a' * 64}/kubepods/pod{UID}", UID),
    ],
)
async def test_pods_cgroup_is_found_and_read(node, pods, version, cgroup, uid):
    tree, file, busy, empty = "/sys/fs/cgroup", "cgroup.events", "populated 1\nfrozen 0\n", "populated 0\nfrozen 0\n"
    if version == 1:
        node.path(f"{tree}/cgroup.controllers").unlink()
        tree, file, busy, empty = f"{tree}/pids", "pids.current", "10\n", "0\n"
    node.machine.link(f"/var/log/containers/web_shop_main-{'b' * 64}.log", f"/var/log/pods/shop_web_{uid}/main/0.log")

    for text, state in [(busy, PodState.RUNNING), (empty, PodState.IDLE), ("unreadable", PodState.RUNNING)]:
        node.machine.write(f"{tree}/{cgroup}/{file}", text)
        assert pods.states([uid]) == {uid: state}
    shutil.rmtree(node.path(f"{tree}/{cgroup}"))

    assert pods.states([uid]) == {uid: PodState.ABSENT}
    assert pods.names() == {uid: "shop/web"}


async def test_containers_stand_in_for_a_pod_with_no_cgroup_even_beside_another_kubelets_pods(node, pods):
    node.machine.cgroups = "flat"
    node.machine.write(f"/sys/fs/cgroup/kind/kubepods/pod{UID}/cgroup.events", "populated 1\n")
    pod = await node.run_pod(containers=[Container("main")])
    assert await pods.running([pod.uid]) == {pod.uid}

    node.exit_container(pod)
    assert pods.states([pod.uid]) == {pod.uid: PodState.IDLE}

    await node.delete_pod(pod)
    assert pods.states([pod.uid]) == {pod.uid: PodState.NO_CONTAINERS}


async def test_container_whose_id_is_cut_from_its_link_counts_as_running(node, pods):
    node.machine.cgroups = "flat"
    pod = await node.run_pod("a" * 200, containers=[Container("main")])
    assert pods.states([pod.uid]) == {pod.uid: PodState.RUNNING}


@pytest.mark.parametrize("missing", ["/sys/fs/cgroup", "/var/log/containers"])
async def test_pod_is_not_taken_for_ended_where_the_evidence_is_not_mounted(node, pods, missing):
    shutil.rmtree(node.path(missing))
    assert await pods.running([UID]) is None
