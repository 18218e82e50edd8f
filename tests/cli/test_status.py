import json
import stat

import pytest

import devlet as api
from devlet.sim import PodFailure
from tests.boards import NAME, ONE, Boards, board, is_offered, raising, request


async def test_status_shows_each_device_and_clear_returns_those_out_of_service(node, devlet):
    boards = Boards([*(board(f"b{n}") for n in range(5)), api.Skipped("b9", "[red]no firmware\x1b[2J")])
    boards.on_release = raising(api.Rejected("the reset timed out"))
    await node.start_agent(boards.entry())
    await node.run_pod("web", limits=ONE)
    with pytest.raises(PodFailure):
        await node.delete_pod(await node.run_pod(claims=[node.claim(request(), name="job")]))
    boards.driver.quarantine("b1", "it smells")
    boards.devices[2] = board("b2", fault="too hot")
    boards.driver.changed()
    await node.until(lambda: is_offered(node, "b2") == (False, False))
    root = f"--host-root={node.folder}"

    [driver] = json.loads((await devlet("status", root, "-o", "json")).out)["drivers"]
    assert [(device["id"], device["state"], device["reason"]) for device in driver["devices"]] == [
        ("b0", "out-of-service", "its release from claim default/job failed: the reset timed out"),
        ("b1", "out-of-service", "it is quarantined: it smells"),
        ("b2", "faulty", "too hot"),
        ("b3", "free", None),
        ("b4", "held", None),
    ]
    finished = await devlet("status", root)
    text = finished.out
    assert finished.status == 1
    assert ["b4", "board", "held", "pod", "default/web", "device-plugin"] in [
        line.split() for line in text.splitlines()
    ]
    assert r"[red]no firmware\x1b[2J" in text

    for id in ("b0", "b1"):
        assert (await devlet("clear", root, NAME, id)).out == f"{id} is back in service\n"
        await node.until(lambda id=id: is_offered(node, id) == (True, True))
    assert "nothing changed" in (await devlet("clear", root, NAME, "b4")).out
    assert is_offered(node, "b4") == (True, False)
    unknown = await devlet("clear", root, NAME, "b7")
    assert (unknown.status, "'b7'" in unknown.err) == (1, True)
    assert stat.S_IMODE(node.path(f"/var/lib/kubelet/plugins/{NAME}/devlet.sock").stat().st_mode) == 0o600


async def test_status_without_an_agent_says_so(devlet, tmp_path):
    finished = await devlet("status", f"--host-root={tmp_path}")
    assert (finished.status, f"{tmp_path}/var/lib/kubelet/plugins" in finished.err) == (1, True)
