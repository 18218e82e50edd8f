"""The VFIO example in a real agent process, on a pretend /sys."""

import asyncio
import sys
from pathlib import Path

import pytest

from devlet.sim import Request

EXAMPLE = Path(__file__).parents[2] / "examples/vfio.py"
NAME, ADDRESS = "vfio.example.com", "0000:3b:00.1"
FUNCTION = f"/sys/devices/pci0000:3a/{ADDRESS}"

# Plays the kernel's part in the agent's own process, and kills that process after the given write to /sys.
AGENT = """
import os, pathlib, sys
from devlet.cli import main

writes_left = int(sys.argv.pop(1))
write_text = pathlib.Path.write_text

def kernel(path, text, *encoding):
    global writes_left
    path = path.resolve()
    if "sys" not in path.parts:
        return write_text(path, text, *encoding)
    if path.name in ("bind", "unbind"):
        link = (path.parents[2] / "devices" / text).resolve() / "driver"
        link.unlink() if path.name == "unbind" else link.symlink_to(os.path.relpath(path.parent, link.parent))
    else:
        write_text(path, text)
    writes_left -= 1
    if not writes_left:
        os.kill(os.getpid(), 9)

pathlib.Path.write_text = kernel
main()
"""


@pytest.fixture
async def start(node, tmp_path):
    for name, text in {"vendor": "0x8086\n", "device": "0x1520\n", "driver_override": "\n"}.items():
        node.machine.write(f"{FUNCTION}/{name}", text)
    for path in ("/dev/vfio/vfio", "/dev/vfio/42", f"/sys/kernel/iommu_groups/42/devices/{ADDRESS}"):
        node.machine.write(path, "")
    for driver in ("igbvf", "vfio-pci"):
        node.machine.write(f"/sys/bus/pci/drivers/{driver}/bind", "")
    node.path("/sys/bus/pci/devices").mkdir()
    node.path(f"/sys/bus/pci/devices/{ADDRESS}").symlink_to(f"../../../devices/pci0000:3a/{ADDRESS}")
    node.path(f"{FUNCTION}/driver").symlink_to("../../../bus/pci/drivers/igbvf")
    node.path(f"{FUNCTION}/iommu_group").symlink_to("../../../kernel/iommu_groups/42")
    config = tmp_path / "devlet.yaml"
    config.write_text(f"drivers: [{{type: '{EXAMPLE}:Vfio', addresses: ['{ADDRESS}', '0000:00:00.0']}}]")
    processes = []

    async def start(die_after=0):
        earlier = node.watcher.plugin(NAME)
        argv = [sys.executable, "-c", AGENT, str(die_after), "run", f"--config={config}", *node.flags()]
        processes.append(await asyncio.create_subprocess_exec(*argv))
        await node.until(lambda: node.watcher.plugin(NAME) not in (None, earlier), 60)
        if earlier is None:  # later ones may find the function held
            await node.until(lambda: node.published(NAME) and node.healthy(f"{NAME}/function"))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.wait()


def binding(node):
    function = node.path(FUNCTION)
    return (function / "driver").readlink().name, (function / "driver_override").read_text().strip()


@pytest.mark.parametrize("pod_is_retried", [True, False])
@pytest.mark.parametrize("write", ["override", "unbind", "bind"])
async def test_function_returns_to_its_own_driver_after_a_crash_in_prepare(node, start, write, pod_is_retried):
    agent = await start(die_after=["override", "unbind", "bind"].index(write) + 1)
    pod = node.create_pod(claims=[node.claim(Request(NAME))])
    await asyncio.gather(node.sync_pod(pod), return_exceptions=True)
    assert await agent.wait() == -9

    await start()
    if pod_is_retried:
        await node.sync_pod(pod)
        assert binding(node) == ("vfio-pci", "vfio-pci")
        assert set(pod.main.device_nodes) == {"/dev/vfio/vfio", "/dev/vfio/42"}
    await node.delete_pod(pod)

    assert binding(node) == ("igbvf", "")


async def test_release_that_a_crash_cuts_short_is_finished_unasked(node, start):
    agent = await start(die_after=5)
    pod = await node.run_pod(limits={f"{NAME}/function": 1})
    await node.delete_pod(pod)
    assert await agent.wait() == -9
    assert not node.path(f"{FUNCTION}/driver").exists()

    await start()

    await node.until(lambda: node.path(f"{FUNCTION}/driver").exists())
    assert binding(node) == ("igbvf", "")
