"""The simulator sends a plugin what the real kubelet sends, and gives a container what the real runtime gives."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from devlet.sim import Node, Release
from tests.node.fidelity import plugin
from tests.node.fidelity.nodes import Real, Simulated
from tests.node.fidelity.recorder import Names, Recorder
from tests.node.fidelity.scenarios import LAST, TOGETHER

pytestmark = pytest.mark.matrix

NAMES = {scenario: Names(number) for number, scenario in enumerate([*TOGETHER, LAST])}


async def play(nodes, calls):
    """Run every scenario, and return its transcript or its exception, by scenario."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(len(nodes)))

    async def one(scenario):
        recorder = Recorder(nodes[scenario], NAMES[scenario], calls)
        await recorder.begin()
        await scenario(recorder)
        return recorder.transcript

    outcomes = await asyncio.gather(*map(one, TOGETHER), return_exceptions=True)
    outcomes += await asyncio.gather(one(LAST), return_exceptions=True)
    return dict(zip(NAMES, outcomes, strict=True))


def create_files(node, calls):
    calls.touch()
    node.path(plugin.FILES).mkdir(exist_ok=True)
    for name in plugin.DEVICES:
        node.path(f"{plugin.FILES}/{name}").write_text(f"{plugin.FILES}/{name}")


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    entries = [
        {"type": f"{plugin.__file__}:Probe", "name": name, "api": api}
        for names in NAMES.values()
        for name, api in [(names.by_limit, "device-plugin"), (names.by_claim, "dra")]
    ]
    path = tmp_path_factory.mktemp("fidelity") / "devlet.yaml"
    path.write_text(yaml.safe_dump({"drivers": entries}))
    return path


@pytest.fixture(scope="module")
def real(cluster, drivers):
    create_files(cluster.node, calls := drivers.with_name("real.jsonl"))
    nodes = {scenario: Real(cluster, names) for scenario, names in NAMES.items()}
    try:
        cluster.start_agent("--config", drivers, env={"FIDELITY_CALLS": str(calls)})
        return asyncio.run(play(nodes, calls))
    finally:
        try:
            for node in nodes.values():
                node.namespace.delete(*node.namespace.pods())
        finally:
            cluster.stop_agents()


@pytest.fixture(scope="module")
def simulated(cluster, drivers):
    version = cluster.api.find("Node")[0]["status"]["nodeInfo"]["kubeletVersion"].partition("-")[0].partition("+")[0]
    gates = {gate: cluster.has_gate(gate) for gate in Release.parse(version, gates=True).gates}

    async def simulate():
        async with Node(drivers.with_name("host"), version, gates=gates) as node:
            create_files(node, calls := drivers.with_name("simulated.jsonl"))
            env = {name: value for name, value in os.environ.items() if not name.startswith("DEVLET_")}
            argv = [sys.executable, "-m", "devlet", "run", "--config", drivers, *node.flags()]
            agent = await asyncio.create_subprocess_exec(*argv, env=env | {"FIDELITY_CALLS": str(calls)})
            try:
                return await play({scenario: Simulated(node, names) for scenario, names in NAMES.items()}, calls)
            finally:
                if agent.returncode is None:
                    agent.kill()
                await agent.wait()

    return asyncio.run(simulate())


@pytest.mark.parametrize("scenario", NAMES)
def test_simulator_agrees_with_the_real_node(simulated, real, scenario):
    for outcome in (real[scenario], simulated[scenario]):
        if isinstance(outcome, BaseException):
            raise outcome

    # Calls must have been recorded after the registration, or two empty transcripts would agree.
    assert any(step["sent"] for step in real[scenario][1:])
    assert yaml.safe_dump(simulated[scenario], width=500) == yaml.safe_dump(real[scenario], width=500)
