import asyncio
import threading
from types import SimpleNamespace

import pytest

import devlet
from devlet.core.hooks import Hooks
from devlet.core.inventory import discover
from devlet.core.snapshot import examine
from devlet.sim import PodFailure
from tests.boards import APIS, NAME, RESOURCE, SHORT_DEADLINE, board, run_by

B0, B1 = board("b0"), board("b1")
RESCANS = {
    "two": ([B0, B1], ()),
    "reordered": ([B1, B0], ()),
    "one": ([B0], ()),
    "twice": ([B0, B1, B1], ()),
    "faulty": ([B0, board("b1", fault="hot")], ()),
    "skipped": ([B0, B1, devlet.Skipped("b2", "in use")], ()),
    "nonsense": ([B0, B1, "b2", board(["b3"])], ()),
    "left out": ([B0, board("b1", attributes={"bad-name": 1})], ()),
    "fixed": ([B0, B1], ("spare",)),
    "badly fixed": ([B0, B1], ("no/slash",)),
}


@pytest.mark.parametrize("now", RESCANS)
async def test_rescan_finds_what_a_first_scan_would_whatever_came_before(now):
    found, fixed = RESCANS[now]
    driver = SimpleNamespace(discover=lambda: found, fixed_resources=fixed, host=None)
    for before in RESCANS.values():
        assert await discover(driver, Hooks(), examine(*before)) == examine(found, fixed)


async def test_last_good_inventory_stays_while_discover_fails(node, caplog):
    class Flaky(devlet.Driver):
        name = NAME
        runs = 0

        async def discover(self):
            self.runs += 1
            yield board("b0")
            if self.runs in (2, 3):
                raise OSError("the bus is busy")
            yield board("b1" if self.runs == 1 else "b2")

        async def monitor(self):
            await node.until(lambda: node.healthy(RESOURCE))
            self.changed()
            await asyncio.Future()

    await node.start_agent(Flaky)
    await node.until(lambda: node.healthy(RESOURCE) == ["b0", "b2"])

    assert caplog.text.count("the bus is busy") == 1
    assert all(len(message.devices) >= 2 for message in node.device_plugins.lists[RESOURCE])


async def test_discover_runs_when_a_watched_folder_changes_even_one_that_comes_and_goes(node):
    class Watching(devlet.Driver):
        name = NAME
        watch_paths = ("/dev/fpga/by-id",)

        def discover(self):
            return [board("fixed"), *(board(path.name) for path in self.host.path("/dev/fpga/by-id").glob("*"))]

    await node.start_agent(Watching)
    folder = node.path("/dev/fpga/by-id")
    for name in ("b0", "b1"):
        folder.mkdir(parents=True)
        (folder / name).touch()
        await node.until(lambda name=name: name in node.healthy(RESOURCE))
        (folder / name).unlink()
        folder.rmdir()
        folder.parent.rmdir()
        await node.until(lambda: node.healthy(RESOURCE) == ["fixed"])


async def test_hooks_run_in_order_and_a_monitor_that_ends_is_called_again(node):
    calls = []

    class Ordered(devlet.Driver):
        name = NAME

        def start(self):
            calls.append("start")
            assert threading.current_thread().daemon

        def discover(self):
            calls.append("discover")
            return []

        async def monitor(self):
            calls.append("monitor")
            raise SystemExit(3)

        async def stop(self):
            calls.append("stop")

    await node.start_agent(Ordered)
    await node.until(lambda: calls.count("monitor") > 1)
    await node.stop_agent()

    assert (calls[0], calls[-1], calls.count("start")) == ("start", "stop", 1)


async def test_folders_that_discover_adds_to_watch_paths_are_watched(node):
    class Nested(devlet.Driver):
        name = NAME
        fixed_resources = ("board",)

        @property
        def watch_paths(self):
            return ["/bus", *(f"/bus/{path.name}" for path in self.host.path("/bus").glob("*"))]

        def discover(self):
            return [board(path.name) for path in self.host.path("/bus").glob("*/*")]

    await node.start_agent(Nested)
    assert node.device_plugins.devices[RESOURCE] == {}

    for name in ("b0", "b1"):
        node.machine.write(f"/bus/001/{name}", "")
        await node.until(lambda name=name: name in node.healthy(RESOURCE))


@pytest.mark.parametrize("api", APIS)
async def test_driver_can_have_discover_run_before_each_use(node, api):
    class Careful(devlet.Driver):
        name = NAME
        discover_before_use = True
        fault = None

        def discover(self):
            yield board("b0", fault=self.fault)

    await node.start_agent(Careful)
    node.dra.deadline = SHORT_DEADLINE
    Careful.fault = "another disk is behind the link"

    with pytest.raises(PodFailure, match="another disk is behind the link"):
        await run_by(node, api)
