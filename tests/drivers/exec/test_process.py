"""Programs that misbehave, and what becomes of their processes and their state."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from devlet import Allocation, Device, NotYet, Rejected
from devlet.model.errors import Failure
from devlet.sim import until
from tests.drivers.exec.scripts import DAEMON, RECORD


def allocation(id="a", **fields):
    devices = (Device(id, "board", **fields),)
    return Allocation(id=f"for-{id}", devices=devices, exclusive=devices, params={}, api="dra")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("yes", "standard output"),
        ("yes >&2", "standard error"),
        ("exit 0", "left processes"),
        ("echo broken >&2; exit 3", "status 3.*broken"),
        ("kill -9 0", "signal 9"),
    ],
)
def test_failed_hook_says_why_and_leaves_no_process(script, body, cause):
    driver, before = script.driver(prepare=DAEMON + body), os.listdir("/proc/self/fd")
    with pytest.raises(Failure, match=f"prepare.*{cause}"):
        driver.prepare(allocation())
    assert not script.has_live_process()
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_hung_hook_is_killed_and_its_state_is_kept(script):
    hang = 'echo 1 > "$DEVLET_STATE/k"; [ -e hang ] || exit 0; : > "$DEVLET_STATE/k"; flock alive sleep 100'
    script.driver(prepare=hang).prepare(held := allocation())
    (script.folder / "hang").touch()
    (script.folder / "alive").touch()
    with pytest.raises(Failure, match="timeoutSeconds"):
        script.driver(prepare=hang, timeoutSeconds={"prepare": 0.5}).prepare(held)
    assert not script.has_live_process()
    script.driver().release(held)
    assert script.inputs("release")[0]["state"] == {"k": "1\n"}


async def test_hung_hook_locks_only_its_own_device(script):
    driver = script.driver(prepare='[ "$DEVLET_DEVICES" = b ] || { : > up; until [ -e go ]; do sleep 0.01; done; }')
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(driver.prepare, allocation("a"))
        try:
            await until((script.folder / "up").exists)
            driver.prepare(allocation("b"))
            with pytest.raises(NotYet, match="device a"):
                driver.release(allocation("a"))
        finally:
            (script.folder / "go").touch()
        hung.result()
    driver.release(allocation("a"))


def test_program_need_not_read_a_large_input(script):
    large = allocation(data="x" * 300_000)
    driver = script.driver(prepare=":")
    driver.prepare(large)
    driver.release(large)
    assert script.inputs("release")[0]["devices"][0]["data"] == large.devices[0].data


@pytest.mark.parametrize(("command", "cause"), [("./missing", "No such file"), ("./driver.sh", "executable")])
def test_program_that_cannot_run_is_named(script, command, cause):
    with pytest.raises(Failure, match=f"{command}.*{cause}"):
        script.driver(command=[command]).discover()


def test_output_that_is_not_json_names_the_hook(script):
    driver = script.driver(discover="echo scanning", prepare="echo flashing")
    with pytest.raises(Failure, match=r"discover.*scanning"):
        driver.discover()
    with pytest.raises(Rejected, match=r"prepare.*flashing"):
        driver.prepare(allocation())


@pytest.mark.parametrize("make", ["mkdir bad", "mkfifo bad", r"printf '\377' > bad", "yes | head -c 200000 > bad"])
def test_state_that_cannot_be_stored_fails_prepare_but_not_release(script, make):
    prepare = f'cd "$DEVLET_STATE"; echo 1 > good; {make}'
    driver = script.driver(prepare=prepare, release=f'{RECORD}; test -e "$DEVLET_STATE/bad"')
    with pytest.raises(Rejected, match="DEVLET_STATE"):
        driver.prepare(held := allocation())
    driver.release(held)
    assert script.inputs("release")[0]["state"] == {"good": "1\n"}
    assert not os.listdir(script.folder / "data/exec/state")
