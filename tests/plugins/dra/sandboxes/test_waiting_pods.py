"""The start gate's notes. The script needs a real network namespace to make one, so these tests write them."""

import json

import pytest

from devlet.core.start_gate import ContainerStartGate
from devlet.platform.folders import folder_events
from devlet.platform.root import HostRoot
from devlet.platform.signal import Signal
from devlet.plugins.dra.sandboxes.waiting_pods import WaitingPods
from devlet.runtime.nri import PodSandbox


class Namespaces:
    def inode(self, netns):
        return {"/var/run/netns/cni-gone": 0, "/var/run/netns/cni-unseen": None}.get(netns, 7)


def state(name, **more):
    fields = {"id": f"id-{name}", "namespace": "default", "name": name, "uid": f"uid-{name}"}
    return json.dumps({"annotations": {f"io.kubernetes.cri.sandbox-{k}": v for k, v in fields.items()} | more})


@pytest.fixture
def gate(tmp_path):
    gate = ContainerStartGate(HostRoot(tmp_path), "/plugin")
    gate.notes_folder.mkdir(parents=True)
    return gate


async def test_each_live_sandbox_is_reported_once_and_no_other(gate):
    for name, text in {
        "a@cni-early": state("early"),
        "b@cni-early": state("early"),
        "a@cni-gone": state("gone"),
        "a@cni-unseen": state("unseen"),
        "a@cni-forged": state("forged", **{"io.kubernetes.cri-o.SandboxID": "other"}),
        "a@cni-other": '{"annotations": {}}',
        "a@cni-late": state("late")[:20],
    }.items():
        (gate.notes_folder / name).write_text(text)
    found, changed = [], Signal()

    async with folder_events() as folders:
        with WaitingPods(gate, Namespaces()).following(folders, lambda each: (found.append(each), changed.notify())):
            (gate.notes_folder / "a@cni-late").write_text(state("late"))
            await changed.until(lambda: len(found) > 1)

    assert found == [
        PodSandbox(f"id-{name}", "default", name, f"uid-{name}", f"/var/run/netns/cni-{name}")
        for name in ("early", "late")
    ]
    assert not (gate.notes_folder / "a@cni-gone").exists()
    gate.remove("a")
    assert [note.name for note in gate.notes_folder.iterdir()] == ["b@cni-early"]
