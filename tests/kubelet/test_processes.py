import contextlib

import pytest

from devlet.kubelet.pods import Pods
from devlet.system.root import HostRoot

UID, OTHER = "0f3c2a1e-7b1d-4c55-9a40-1d2e3f4a5b6c", "11111111-2222-3333-4444-555555555555"
STATIC = "5d41402abc4b2a76b9719d911017c592"


@pytest.mark.parametrize(
    ("cgroup", "uid"),
    [
        (f"/kubepods/burstable/pod{UID}/abc", UID),
        (f"/../../pod{UID}/abc", UID),
        (f"/../../../besteffort/pod{STATIC}/abc", STATIC),
        (f"/../../kubepods-burstable-pod{UID.replace('-', '_')}.slice/cri-containerd-abc.scope", UID),
    ],
)
async def test_pod_is_seen_to_run_also_from_a_cgroup_namespace(node, cgroup, uid):
    for pid, path in [(7001, cgroup), (7002, f"/kubepods/pod{OTHER}/def")]:
        node.machine.write(f"/proc/{pid}/cgroup", f"0::{path}\n")
    with contextlib.closing(Pods(HostRoot(node.folder), "/var/lib/kubelet")) as pods:
        assert await pods.running({uid, "22222222-2222-3333-4444-555555555555"}) == {uid}
