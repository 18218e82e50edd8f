"""A path that no runtime would take as a device node is not offered."""

import os

import pytest

import devlet
from devlet.agent.host import NodeHost
from devlet.config import entry_for
from devlet.core.device_nodes import DeviceFiles
from devlet.kubelet import sockets
from devlet.platform.root import HostRoot


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        *((name, True) for name in ("fifo", "to-fifo", "absent", "empty", "nodes")),
        *((name, False) for name in ("file", "to-file", "socket", "files")),
    ],
)
def test_only_what_a_runtime_takes_is_offered(tmp_path, name, offered):
    for folder in ("empty", "nodes", "files"):
        (tmp_path / folder).mkdir()
    for fifo in ("fifo", "nodes/z"):
        os.mkfifo(tmp_path / fifo)
    for file in ("file", "nodes/a", "files/a"):
        (tmp_path / file).touch()
    for target in ("fifo", "file"):
        (tmp_path / f"to-{target}").symlink_to(f"/{target}")
    sockets.listen(tmp_path / "socket").close()
    device = devlet.Device("d", "r", edits=devlet.Edits(device_nodes=["/fifo", f"/{name}"]))

    [result] = DeviceFiles(NodeHost("node", HostRoot(tmp_path), "/data")).screened([device])

    assert result is device if offered else f"/{name} " in result.reason


async def test_file_that_matches_a_glob_is_offered_by_neither_api(node):
    class Lines(devlet.Driver):
        name = "lines.example.com"

        def discover(self):
            for path in self.host.path("/dev").glob("line*"):
                yield devlet.Device(path.name, "line", edits=devlet.Edits(device_nodes=[f"/dev/{path.name}"]))

    node.machine.write("/dev/line0")
    node.machine.write("/dev/line1", "what a shell wrote here while the device was unplugged")
    await node.start_agent(entry_for(Lines))
    assert node.healthy(f"{Lines.name}/line") == list(node.published(Lines.name)) == ["line0"]

    node.machine.write("/dev/line0", "a driver may write to a stand-in")
    pod = await node.run_pod(limits={f"{Lines.name}/line": 1})
    assert set(pod.main.device_nodes) == {"/dev/line0"}
