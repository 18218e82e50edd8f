"""The public kit, used as a driver's author would."""

import asyncio
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass

import pytest

import devlet
from devlet.testing import PodFailure, SimulatedNode, Unschedulable

LIMIT = {"lamps.example.com/lamp": 1}


@dataclass
class Params:
    watts: int = 5


@dataclass
class Settings:
    colors: tuple[str, ...] = ("red", "blue")


class Lamps(devlet.Driver[Params]):
    name = "lamps.example.com"
    settings: Settings
    evict_after_seconds = 300

    def discover(self):
        for color in self.settings.colors:
            fault = "blown" if self.host.path(f"/sys/{color}/blown").exists() else None
            edits = devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/zero", "/dev/lamp")])
            yield devlet.Device(color, "lamp", attributes={"color": color}, fault=fault, edits=edits)

    def prepare(self, allocation):
        if self.host.path("/sys/cold").exists():
            raise devlet.NotYet("warming up")
        [lamp] = allocation.devices
        self.host.path(f"/run/{lamp.id}").write_text("on")
        allocation.report(lamp, data={"lit": True})
        mount = devlet.Mount(f"/run/{lamp.id}", "/switch", read_only=True)
        return devlet.Edits(env={"LAMP": lamp.id, "WATTS": str(allocation.params.watts)}, mounts=[mount])

    def release(self, allocation):
        self.host.path(f"/run/{allocation.devices[0].id}").unlink(missing_ok=True)

    def stop(self):
        self.host.path("/stopped").touch()


def test_pod_by_limit_gets_its_device_and_gives_it_back(devlet_node):
    devlet_node.start(Lamps, Settings(colors=("green",)))
    pod = devlet_node.run_pod(limits=LIMIT)
    assert (pod.phase, pod.env, pod.device_nodes) == (
        "Running",
        {"LAMP": "green", "WATTS": "5"},
        {"/dev/lamp": "/dev/zero"},
    )
    assert pod.mounts == pod.read_only_mounts == {"/switch": "/run/green"}
    with pytest.raises(Unschedulable, match=r"lamps.example.com/lamp.* 1.* 0"):
        devlet_node.run_pod(limits=LIMIT)
    pod.restart_container()
    pod.delete()
    assert not devlet_node.path("/run/green").exists()


@pytest.mark.cel
async def test_pod_by_claim_in_an_async_test(devlet_node):
    devlet_node.start(Lamps)
    claim = devlet_node.claim(selector='device.attributes["lamps.example.com"].color == "red"', parameters={"watts": 9})
    pod = devlet_node.run_pod(claims=[claim])
    assert (pod.env["LAMP"], pod.env["WATTS"], claim.devices) == ("red", "9", ["red"])
    assert claim.status["devices"][0]["data"] == {"lit": True}
    with pytest.raises(Unschedulable, match=r"\bblue\b"):
        devlet_node.run_pod(claims=[devlet_node.claim(selector='device.attributes["lamps.example.com"].size == 1')])


@pytest.mark.parametrize("release", ["1.31.4", "1.34.3", "1.37.0"])
def test_pods_outlast_every_outage(release):
    with SimulatedNode(release) as node:
        node.start(Lamps)
        pods = [node.run_pod(limits=LIMIT), node.run_pod(claims=[node.claim()])]
        node.restart_kubelet()
        assert node.healthy(*LIMIT)
        assert node.published()
        node.crash_agent()
        node.start_agent()
        node.reboot()
        assert not node.path("/stopped").exists()
        assert [node.path(pod.mounts["/switch"]).read_text() for pod in pods] == ["on", "on"]
        node.stop_agent()
        assert node.path("/stopped").exists()


def test_cut_off_api_server_and_forced_deletion_hold_a_pod_back(devlet_node):
    devlet_node.start(Lamps, {"colors": ["red"], "api": "dra"})
    first = devlet_node.create_pod(claims=[devlet_node.claim()])
    with devlet_node.api_server_cut_off(), pytest.raises(PodFailure, match="FailedPrepareDynamicResources"):
        first.start()
    first.start()
    first.force_delete()
    second = devlet_node.create_pod(claims=[devlet_node.claim()])
    with pytest.raises(PodFailure, match=r"FailedPrepareDynamicResources.*\bred\b"):
        second.start()
    first.delete()
    second.start()


@pytest.mark.devlet_node(gates=True)
def test_clock_fires_rescan_eviction_and_a_prepares_deadline(devlet_node):
    real = time.monotonic
    devlet_node.start(Lamps)
    pod = devlet_node.run_pod(claims=[devlet_node.claim()])
    devlet_node.write("/sys/blue/blown")
    devlet_node.advance(20)
    assert pod.health == {"blue": "Healthy"}
    devlet_node.advance(15)
    assert pod.health == {"blue": "Unhealthy"}
    devlet_node.advance(280)
    assert (pod.health, pod.evicted) == ({"blue": "Unhealthy"}, False)
    devlet_node.wait_until(lambda: pod.evicted, 30)
    devlet_node.write("/sys/cold")
    with pytest.raises(PodFailure, match="warming up"):
        devlet_node.run_pod(limits=LIMIT)
    with pytest.raises(TimeoutError):
        devlet_node.wait_until(lambda: False, 5)
    assert time.monotonic is real


@pytest.mark.devlet_node("1.36.0")
def test_health_turns_unknown_while_discover_hangs(devlet_node):
    class Hanging(Lamps):
        hangs = False

        async def discover(self):
            await asyncio.sleep(100 * self.hangs)
            return list(super().discover())

    devlet_node.start(Hanging)
    pod = devlet_node.run_pod(claims=[devlet_node.claim()])
    devlet_node.driver.hangs = True
    devlet_node.advance(70)
    assert pod.health == {"blue": "Unknown"}
    devlet_node.wait_until(lambda: pod.health == {"blue": "Healthy"})


def test_config_file_is_served_and_followed(devlet_node, tmp_path):
    config = tmp_path / "devlet.yaml"
    text = "drivers: [{type: mock, name: a.example.com, resources: {gpu: {count: %d}}}]"
    config.write_text(text % 1)
    devlet_node.start_config(config)
    assert len(devlet_node.healthy("a.example.com/gpu")) == 1
    config.write_text(text % 3)
    devlet_node.wait_until(lambda: len(devlet_node.published()) == 3)


class AttachRunner(Lamps):
    def attach(self, allocation, sandbox):
        time.sleep(0.05)  # slower than the runtime, which has to be made to wait
        self.host.path("/run/attached").write_text(sandbox.pod_name)

    def detach(self, allocation, sandbox):
        self.host.path("/run/attached").unlink(missing_ok=True)


@pytest.mark.devlet_node(nri=True)
def test_driver_attaches_through_nri(devlet_node):
    devlet_node.start(AttachRunner)
    devlet_node.advance(100)
    pod = devlet_node.run_pod(claims=[devlet_node.claim()])
    assert devlet_node.path("/run/attached").read_text() == pod.name


@pytest.mark.cel
def test_impossible_set_ups_are_refused(devlet_node):
    node = devlet_node

    def refused(call, named):
        """`named` is the value at fault, or the code that the error must suggest."""
        with pytest.raises(ValueError, match=re.escape(named)):
            call()

    refused(lambda: SimulatedNode("1.20.0"), "1.20.0")
    refused(lambda: SimulatedNode("1.31.4", gates={"DRADeviceTaints": True}), "DRADeviceTaints")
    refused(lambda: SimulatedNode().claim(), "with SimulatedNode")
    refused(node.claim, "start()")
    refused(node.crash_agent, "start()")
    refused(lambda: node.start(Lamps()), "devlet.Driver")
    refused(lambda: node.start(AttachRunner), "nri=True")
    refused(lambda: node.start(Lamps, Params()), "Settings")
    node.start(Lamps)
    refused(lambda: node.start(Lamps), "stop_agent()")
    refused(lambda: node.run_pod(limits={"lamp": 1}), "lamps.example.com/lamp")
    refused(lambda: node.run_pod(claims=node.claim()), "claims=[node.claim()]")
    refused(lambda: node.claim(*LIMIT), "'lamp'")
    refused(lambda: node.claim(count=0), "count")
    refused(lambda: node.claim(parameters=Params()), "parameters")
    refused(lambda: node.claim(selector="device.("), "device.(")
    refused(lambda: node.claim(capacity={"watts": 1}), "DRAConsumableCapacity")
    refused(lambda: node.advance(-1), "-1")
    refused(lambda: node.create_pod().env, "start()")
    refused(lambda: node.run_pod(limits=LIMIT).health, "ResourceHealthStatus")


def test_device_that_is_never_released_is_a_leak():
    class Stuck(Lamps):
        def release(self, allocation):
            raise OSError("the switch is stuck")

    with pytest.raises(AssertionError, match=r"\bred\b.*the switch is stuck"), SimulatedNode() as node:
        node.start(Stuck)
        node.run_pod(limits=LIMIT)


PROJECT = """
import sys
import time
import devlet

class Untidy(devlet.Driver):
    name = "a.example.com"

    def discover(self):
        yield devlet.Device("a", "a")

    def prepare(self, allocation):
        self.host.path("/run/left").touch()

def test_plugin_alone_loads_no_simulator():
    assert not {"grpclib", "lightkube", "devlet.sim"} & set(sys.modules)

def test_leaks(devlet_node):
    devlet_node.start(Untidy)
    devlet_node.run_pod(claims=[devlet_node.claim()])

def test_keeps(devlet_node):
    devlet_node.keep("/var/run/l*")
    test_leaks(devlet_node)

def test_no_module_that_the_agent_loaded_late_keeps_the_real_clock():
    modules = {name: module for name, module in sys.modules.items() if name.startswith("devlet.")}
    assert [name for name, module in modules.items() if vars(module).get("time") is time] == ["devlet.testing.clock"]
"""


def test_leaked_file_fails_the_test_in_a_project_with_no_other_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(PROJECT)
    command = [sys.executable, "-m", "pytest", "-q", "-Werror", "-p", "devlet.testing.plugin"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert "1 failed, 3 passed in" in said, said
    assert "FAILED test_it.py::test_leaks" in said
    assert "keep('/run/left')" in said


def test_pod_waits_out_the_pause_after_a_failed_prepare():
    with SimulatedNode() as node:
        node.start(Lamps, Settings(colors=("red",)))
        node.write("/sys/cold")
        with pytest.raises(PodFailure, match="warming up"):
            node.run_pod(limits=LIMIT)
        node.path("/sys/cold").unlink()
        assert node.healthy("lamps.example.com/lamp") == []

        node.run_pod(limits=LIMIT)

        assert node.path("/run/red").exists()
