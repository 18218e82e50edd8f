"""A claim's device becomes unusable after its prepare, and the kubelet creates a container without asking the agent."""

import shutil

import pytest

import devlet
from devlet.core.usage import MISSING
from devlet.sim import Container, PodFailure
from tests.boards import NAME, Boards, board, request


def boards_with_nodes(node):
    for number in range(2):
        node.machine.write(f"/dev/board{number}")
    return Boards([board(f"b{n}", edits=devlet.Edits(device_nodes=[f"/dev/board{n}"])) for n in range(2)])


async def become(node, boards, *devices):
    [file] = node.cdi_files()
    before = file.read_bytes()
    boards.become(*devices)
    await node.until(lambda: file.read_bytes() != before)


@pytest.mark.parametrize("id", ["b0", "b1"])  # the first device's CDI IDs include those of the whole request
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (None, MISSING),
        ({"fault": "too hot", "edits": devlet.Edits(device_nodes=["/dev/board0"])}, "too hot"),
        ({"fault": "too hot", "edits": devlet.Edits(mounts=[devlet.Mount("/dev")])}, "too hot"),
        ({"fault": "too hot", "edits": devlet.Edits()}, "too hot"),
        ({"fault": "x/../../dev/board0", "edits": devlet.Edits(device_nodes=["/dev/board0"])}, "dev/board0"),
        ({"edits": devlet.Edits(device_nodes=["/dev/empty"])}, "device nodes"),
    ],
)
async def test_container_names_its_unusable_device_and_starts_once_it_is_back(node, id, fields, reason):
    node.machine.folder("/dev/empty")
    boards = boards_with_nodes(node)
    sound = boards.devices
    await node.start_agent(boards.entry())
    pod = await node.run_pod(claims=[node.claim(request("b0", "b1"), name="both")])
    given = pod.main

    await become(node, boards, *(each for each in sound if each.id != id), *([board(id, **fields)] if fields else []))
    refused = f"CreateContainerError.*claim default/both: device {id} is unusable: .*{reason}"
    with pytest.raises(PodFailure, match=refused):
        await node.restart_container(pod)

    await node.stop_agent()
    shutil.rmtree(node.path(node.cdi_dir))
    await node.start_agent(boards.entry())
    with pytest.raises(PodFailure, match=refused):
        await node.sync_pod(pod)

    await become(node, boards, *sound)
    await node.sync_pod(pod)
    assert pod.main == given
    await node.delete_pod(pod)
    assert node.cdi_files() == []


async def test_other_claim_of_the_pod_is_not_blamed(node):
    boards = boards_with_nodes(node)
    await node.start_agent(boards.entry())
    containers = [Container(id, claims=[node.claim(request(id))]) for id in ("b0", "b1")]
    pod = await node.run_pod(containers=containers)

    boards.change("b1", fault="too hot")
    await node.until(lambda: "b1" not in node.published(NAME))

    await node.restart_container(pod, "b0")
    with pytest.raises(PodFailure, match="device b1 is unusable"):
        await node.restart_container(pod, "b1")
