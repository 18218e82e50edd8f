"""A real agent process gets SIGKILL in the middle of `prepare`, and the next one must put things right."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from devlet.sim import PodFailure
from devlet.sim.objects import Request
from tests.drivers.exec.scripts import DAEMON, NAME, RECORD, RESOURCE

BOARD = """echo '[{"id": "a", "resource": "board"}]'"""
STORE = 'echo half > "$DEVLET_STATE/flashed"; echo $PPID > reaper'
ALONE = f"flock -n alive true || : > overlap; {RECORD}"
# Other process IDs and another /proc, as in another container.
CONTAINER = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture
async def start(node, script):
    agents = []

    async def start(*prefix):
        with open(script.folder / "log", "a") as log:
            argv = [*prefix, sys.executable, "-m", "devlet", "run", "--config", script.config, *node.flags()]
            agents.append(await asyncio.create_subprocess_exec(*argv, stderr=log))
        await node.until(lambda: node.device_plugins.endpoint(RESOURCE) and node.watcher.plugin(NAME))
        return agents[-1]

    yield start
    (script.folder / "go").touch()
    for agent in agents:
        with contextlib.suppress(ProcessLookupError):
            agent.kill()
        await agent.wait()


async def kill_in_prepare(node, script, agent, api, before_kill=lambda: None):
    await node.until(lambda: node.healthy(RESOURCE) and node.published(NAME))
    spec = {"claims": [node.claim(Request(NAME))]} if api == "dra" else {"limits": {RESOURCE: 1}}
    pod = node.create_pod(**spec)
    starting = asyncio.create_task(node.sync_pod(pod))
    await node.until((script.folder / "up").exists)
    before_kill()
    agent.kill()
    await agent.wait()
    with pytest.raises(PodFailure):
        await starting
    await node.until(lambda: not node.device_plugins.endpoints)
    return pod


@pytest.mark.parametrize("api", ["dra", "device-plugin"])
async def test_release_gets_the_state_and_no_process_survives(node, script, start, api):
    script.write(BOARD, prepare=f"{STORE}; {DAEMON} sleep 100", release=ALONE)
    pod = await kill_in_prepare(node, script, await start(), api)
    await node.until(lambda: not script.has_live_process())
    await start()
    await node.delete_pod(pod)
    await node.until(lambda: script.inputs("release"))
    assert script.inputs("release")[0]["state"] == {"flashed": "half\n"}


@pytest.mark.parametrize("hook", ["prepare", "release"])
async def test_agent_in_another_container_waits_for_a_child_that_survives(node, script, start, hook):
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    child = "flock alive sh -c ': > up; until [ -e go ]; do sleep 0.01; done' & wait"
    script.write(BOARD, prepare=f"if [ -e up ]; then {ALONE}; else {STORE}; {child}; fi", release=ALONE)
    agent = await start()

    def kill_reaper():
        agent.send_signal(signal.SIGSTOP)
        os.kill(int((script.folder / "reaper").read_text()), signal.SIGKILL)

    pod = await kill_in_prepare(node, script, agent, "dra", kill_reaper)
    await start(*CONTAINER)
    call = asyncio.create_task(node.sync_pod(pod) if hook == "prepare" else node.delete_pod(pod))
    await node.until(lambda: "earlier hook" in (script.folder / "log").read_text())
    assert script.has_live_process() and not script.inputs(hook)
    (script.folder / "go").touch()
    await call
    await node.until(lambda: script.inputs(hook))
    assert script.inputs(hook)[0]["state"] == {"flashed": "half\n"}
    assert not (script.folder / "overlap").exists()
