"""`Edits.cdi_devices`, under both APIs."""

import pytest

import devlet
from devlet.model.checks import edits_problems
from devlet.sim import PodFailure
from tests.boards import ONE, Boards, board, request
from tests.cdi_specs import KIND, device, spec


def naming(name):
    return devlet.Edits(cdi_devices=[f"{KIND}={name}"])


@pytest.fixture
def boards(node):
    node.machine.write("/etc/cdi/npu.json", spec(*(device(name, env=[f"{name}=1"]) for name in ("A", "B", "C"))))
    return Boards([board("b0", edits=naming("A"))], on_prepare=lambda _: naming("B"))


@pytest.fixture(params=["limit", "claim"])
def run(node, request):
    return lambda: node.run_pod(**({"limits": ONE} if request.param == "limit" else {"claims": [claim(node)]}))


def claim(node):
    return node.claim(request())


@pytest.mark.parametrize("name", ["npu=0", "vendor.com/npu", "vendor.com/npu=0,1", "vendor.com/npu=0\n", 7, ["a"]])
def test_bad_name_is_refused(name):
    assert "cdi_devices" in next(edits_problems(devlet.Edits(cdi_devices=[name])))


async def test_names_of_a_device_and_of_prepare_reach_the_container_also_after_a_reboot(node, boards, run):
    await node.start_agent(boards.entry())
    pod = await run()
    assert (pod.main.env.keys() - {"DEVLET"}, pod.main.mounts) == ({"A", "B"}, {})

    await node.stop_agent()
    for file in node.cdi_files():
        file.unlink()
    await node.start_agent(boards.entry())
    await node.restart_container(pod)
    assert pod.main.env.keys() - {"DEVLET"} == {"A", "B"}

    await node.delete_pod(pod)
    await node.until(lambda: not node.cdi_files())


async def test_container_does_not_restart_under_a_name_that_its_device_no_longer_has(node, boards, run):
    await node.start_agent(boards.entry())
    pod = await run()
    await node.stop_agent()
    boards.devices = [board("b0", edits=naming("C"))]
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure, match="CDI"):
        await node.restart_container(pod)


async def test_container_with_a_limit_does_not_start_if_the_runtime_has_cdi_off(node, boards):
    node.runtime.cdi_enabled = False
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure, match="enable_cdi"):
        await node.run_pod(limits=ONE)
