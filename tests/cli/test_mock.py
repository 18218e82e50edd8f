from devlet.config import entry_for
from devlet.drivers.mock import Mock
from tests.boards import NAME, Boards, board

GPUS = "gpu.example.com"


async def test_change_is_published_by_the_time_the_command_returns_and_outlasts_the_agent(node, devlet):
    resources = {"gpu": {"count": 2}, "nic": {"partitions": {"half": 2}}}
    entry = entry_for(Mock, name=GPUS, resources=resources, faults={"gpu-1": "hot"})
    agent = await node.start_agent(entry, Boards([board("b0")]).entry())

    async def mock(*arguments):
        finished = await devlet("mock", f"--host-root={node.folder}", *arguments)
        return finished.status, (finished.out + finished.err).strip()

    def faults():
        return {
            id: device.fault for id, device in agent.agent.supervisors[0].runtime.inventory.snapshot.devices.items()
        }

    def healthy():
        return sorted(node.device_plugins.healthy(f"{GPUS}/gpu"))

    assert healthy() == ["gpu-0"]
    assert await mock("heal", GPUS, "gpu-1") == (0, "gpu-1 has no fault")
    assert healthy() == ["gpu-0", "gpu-1"]
    assert await mock("fail", GPUS, "gpu-0", "--reason", "smoke") == (0, "gpu-0 has a fault")
    assert healthy() == ["gpu-1"]
    await mock("unplug", GPUS, "nic-0")
    status, text = await mock("plug", GPUS, "nic-0-half-1")
    assert (status, "nic-0-half-1" in text, text.count("nic-0")) == (1, True, 2)  # it names the whole device too
    status, text = await mock("fail", GPUS, "gpu-2")
    assert (status, "'gpu-2'" in text) == (1, True)
    status, text = await mock("fail", NAME, "b0")
    assert (status, NAME in text, "'mock'" in text) == (1, True, True)

    await agent.stop()
    agent = await node.start_agent(entry)
    assert faults() == {"gpu-0": "smoke", "gpu-1": None}
    await mock("plug", GPUS, "nic-0")
    assert len(faults()) == 5
