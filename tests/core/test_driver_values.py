"""Whatever a driver puts in a device or a `Skipped`, the other devices are served and `devlet status` answers."""

import asyncio
import enum
from pathlib import Path

import pytest

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from devlet.core.snapshot import examine, is_unchanged
from tests.boards import NAME, RESOURCE, Boards, board, is_offered, request


class Text(str):
    """Like numpy.str_."""


class Number(int):
    pass


class Kind(enum.StrEnum):
    FAST = "fast"


class Hostile:
    def __eq__(self, other):
        raise RuntimeError("cannot compare")

    def __repr__(self):
        raise RuntimeError("cannot show")


def edits(**fields):
    return {"edits": devlet.Edits(**fields)}


SKIPPED = [
    devlet.Skipped(Path("/dev/a"), OSError(5, "Input/output error")),
    devlet.Skipped(["a"], ["no firmware"]),
    devlet.Skipped(None, {"why": b"\xff"}),
    devlet.Skipped("\udcff\0", "x" * 10**6),
    devlet.Skipped(Hostile(), Hostile()),
]
REFUSED = [
    {"data": Hostile()},
    {"shares": Hostile()},
    {"edits": None},
    edits(oci_hooks=[devlet.OciHook("prestart", ["/bin/true"], env=["A=b"])]),
    edits(device_nodes=[devlet.DeviceNode(["/dev/a"], "/dev/a", major=1, minor=3)]),
    edits(device_nodes=[devlet.DeviceNode("/dev/a\0")]),
    edits(mounts=[devlet.Mount("/opt", read_only="no")]),
]
FAULTS = [OSError(), "\udcff\0", "x" * 10**6, Path("/dev/a")]


async def test_odd_values_hide_no_device_and_break_no_command(node):
    boards = Boards(
        [
            *SKIPPED,
            *(board(f"refused{n}", **fields) for n, fields in enumerate(REFUSED)),
            *(board(f"faulty{n}", fault=fault) for n, fault in enumerate(FAULTS)),
            board(
                Text("b0"),
                resource=Text("board"),
                attributes={Text("model"): Text("a"), "kind": Kind.FAST, "slot": Number(3)},
                capacity={"memory": Text("1Gi")},
                numa_node=Number(0),
                **edits(env={Text("A"): Text("b")}, mounts=[devlet.Mount(Text("/opt"))], groups=[Number(5)]),
            ),
        ]
    )
    node.path("/opt").mkdir(exist_ok=True)
    await node.start_agent(boards.entry())
    await node.until(lambda: is_offered(node, "b0") == (True, True))
    boards.devices.append(board("b1"))
    boards.driver.changed()
    await node.until(lambda: sorted(node.healthy(RESOURCE)) == ["b0", "b1"])

    pod = await node.run_pod(claims=[node.claim(request("b0"))])
    socket = node.path(f"/var/lib/kubelet/plugins/{NAME}/{SOCKET_NAME}")
    status = await asyncio.to_thread(ask, socket, command="status")

    assert pod.main.env["A"] == "b"
    assert node.published(NAME)["b0"]["attributes"]["kind"] == {"string": "fast"}
    assert len(status["skipped"]) == len(SKIPPED) + len(REFUSED)
    assert status["skipped"][0]["name"] == "/dev/a"
    assert "Input/output error" in status["skipped"][0]["reason"]
    reasons = [each["reason"] for each in (*status["skipped"], *status["devices"]) if each["reason"]]
    assert len(reasons) == len(SKIPPED) + len(REFUSED) + len(FAULTS)
    assert all(len(reason.encode()) <= 1024 for reason in reasons)


@pytest.mark.parametrize("skipped", SKIPPED, ids=range(len(SKIPPED)))
def test_odd_skipped_is_not_a_change_at_each_rescan(skipped):
    found = [board("b0"), skipped]
    assert is_unchanged(found, (), examine(found))


def test_value_that_cannot_be_compared_is_checked_afresh():
    known, found = examine([board("b0", data=1), board("b1")]), [board("b0", data=Hostile()), board("b1")]
    assert not is_unchanged(found, (), known)
    assert list(examine(found, (), known.devices).devices) == ["b1"]


async def test_prepare_and_quarantine_take_values_that_only_act_as_text(node):
    boards = Boards(on_prepare=lambda allocation: devlet.Edits({Text("KEY"): Text("value")}))
    await node.start_agent(boards.entry())
    await node.until(lambda: is_offered(node, "b1") == (True, True))

    await asyncio.to_thread(boards.driver.quarantine, Path("b1"), OSError("too hot"))
    pod = await node.run_pod(claims=[node.claim(request("b0"))])

    assert pod.main.env["KEY"] == "value"
    await node.until(lambda: is_offered(node, "b1") == (False, False))
