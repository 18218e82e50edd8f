"""An exec driver as its author meets it: in the test kit and the commands."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from devlet.cli.app import app
from devlet.config import load_config
from devlet.model.errors import ConfigError
from devlet.testing import PodFailure
from tests.drivers.exec.scripts import NAME, RECORD, RESOURCE, discover_from

FROM_FILES = discover_from('"$DEVLET_HOST_ROOT"/dev/fpga/*')


@pytest.fixture
def manual(script):
    page = (Path(__file__).parents[3] / "docs/exec.md").read_text()
    script.config.write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    (script.folder / "fpga.sh").write_text(re.search(r"```sh\n(.*?)```", page, re.S)[1])
    return script.config


def test_manuals_driver_serves_both_apis(devlet_node, manual):
    devlet_node.start_config(manual)
    by_claim = devlet_node.run_pod(claims=[devlet_node.claim(parameters={"bitstream": "fft"})])
    assert by_claim.env["BITSTREAM"] == "fft"
    assert devlet_node.run_pod(limits={RESOURCE: 1}).env["BITSTREAM"] == "idle"


def test_manuals_driver_passes_devlet_check(manual):
    argv = [sys.executable, "-m", "devlet", "check", "--config", manual, "-o", "json"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(rule["result"] == "passed" for rule in json.loads(done.stdout)["rules"]) > 10


def test_state_comes_back_after_a_reboot_and_in_release(devlet_node, script):
    prepare = f'{RECORD}; echo once >> "$DEVLET_STATE/runs"'
    devlet_node.start_config(script.write(prepare=prepare, release=f'{RECORD}; cp "$DEVLET_STATE/runs" .'))
    pod = devlet_node.run_pod(claims=[devlet_node.claim()])
    devlet_node.reboot()
    pod.delete()
    assert [each["state"] for each in script.inputs("prepare")] == [{}, {"runs": "once\n"}]
    assert script.inputs("release")[0]["state"] == {"runs": "once\nonce\n"}
    assert (script.folder / "runs").read_text() == "once\nonce\n"


def test_program_gets_no_authors_text_secret_or_descriptor(devlet_node, script, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    prepare = f'{RECORD}; echo "$@" > seen; cat /proc/$$/environ > env; (ls /proc/$$/fd/ -l > fds)'
    with open(script.folder / "agents-own", "w") as file:
        os.set_inheritable(file.fileno(), True)
        devlet_node.start_config(script.write(prepare=prepare, parameters={}, env={"MODE": "fast"}))
        claim = devlet_node.claim(parameters={"text": "$(authors-text)"})
        devlet_node.run_pod(claims=[claim])
    [given] = script.inputs("prepare")
    assert (given["params"], given["claim"]["name"]) == ({"text": "$(authors-text)"}, claim.name)
    env = dict(line.split("=", 1) for line in (script.folder / "env").read_text().split("\0") if line)
    assert {name for name in env if not name.startswith("DEVLET_")} == {"PATH", "MODE"}
    assert (env["DEVLET_DEVICES"], env["DEVLET_EXCLUSIVE"], env["DEVLET_DRIVER"]) == ("a", "a", NAME)
    assert not re.search(f"authors-text|{claim.name}|{given['id']}", str(env))
    assert (script.folder / "seen").read_text() == "prepare\n"
    opened = re.findall(r"-> (?!pipe)(.*)", (script.folder / "fds").read_text())
    assert {Path(path).name for path in opened} == {"driver.sh", "locks"}


def test_status_75_is_retried_and_65_is_shown_on_the_pod(devlet_node, script):
    prepare = f"{RECORD}; [ -e warm ] || {{ : > warm; exit 75; }}; echo no such bitstream >&2; exit 65"
    devlet_node.start_config(script.write(prepare=prepare))
    with pytest.raises(PodFailure, match="no such bitstream"):
        devlet_node.run_pod(claims=[devlet_node.claim()])
    assert len(script.inputs("prepare")) == 2


def test_refused_parameters_reach_no_hook(devlet_node, script):
    devlet_node.start_config(script.write(parameters={"properties": {"speed": {"maximum": 3, "default": 1}}}))
    pod = devlet_node.create_pod(claims=[devlet_node.claim(parameters={"speed": 4})])
    with pytest.raises(PodFailure, match="speed"):
        pod.start()
    pod.delete()
    assert not script.inputs("prepare")
    assert [each["params"] for each in script.inputs("release")] == [{"speed": 1}]


def test_prepare_can_report_in_the_claims_status(devlet_node, script):
    prepare = """echo '{"reports": {"a": {"data": {"slot": 3}}}, "attributes": {"a": {"uuid": "u"}}}'"""
    devlet_node.start_config(script.write(prepare=prepare, metadataFile=True))
    claim = devlet_node.claim()
    assert devlet_node.run_pod(claims=[claim]).attributes["a"]["uuid"] == "u"
    assert devlet_node.wait_until(lambda: claim.status.get("devices"))[0]["data"] == {"slot": 3}


async def test_watched_path_shows_a_new_device(node, script):
    await node.start_agent_from(script.write(FROM_FILES, resources=["board"], watchPaths=["/dev/fpga"]))
    node.machine.write("/dev/fpga/new", "")
    await node.until(lambda: node.healthy(RESOURCE) == ["new"])


async def test_monitor_shows_a_new_device_and_ends_with_the_agent(node, script):
    wait = ": > up; until [ -e go ]; do sleep 0.01; done; echo changed; sleep 100"
    config = script.write(FROM_FILES, on_monitor=f"flock alive sh -c '{wait}'", monitor=True, resources=["board"])
    await node.start_agent_from(config)
    await node.until((script.folder / "up").exists)
    node.machine.write("/dev/fpga/new", "")
    (script.folder / "go").touch()
    await node.until(lambda: node.healthy(RESOURCE) == ["new"])
    await node.stop_agent()
    await node.until(lambda: not script.has_live_process())


async def test_flooding_monitor_is_reported_and_pods_are_served(node, script, caplog):
    await node.start_agent_from(script.write(on_monitor="yes", monitor=True))
    await node.until(lambda: "floods" in caplog.text)
    await node.run_pod(limits={RESOURCE: 1})


def test_entry_says_what_its_pod_needs(script):
    needs = {"privileged": True, "mounts": [{"hostPath": "/lib/firmware"}, {"hostPath": "/sys"}]}
    config = script.write(pod=needs, watchPaths=["/run/fpga", "/dev/fpga"], resources=["board"])
    result = CliRunner().invoke(app, ["manifests", "--config", str(config), "--image", "x"], catch_exceptions=False)
    [agents] = [each for each in yaml.safe_load_all(result.stdout) if each and each["kind"] == "DaemonSet"]
    container = agents["spec"]["template"]["spec"]["containers"][0]
    read_only = {mount["mountPath"]: mount.get("readOnly", False) for mount in container["volumeMounts"]}
    assert container["securityContext"]["privileged"]
    expected = {"/host/lib/firmware": False, "/host/sys": False, "/host/dev": True, "/host/run/fpga": True}
    assert expected.items() <= read_only.items()


def test_entry_sets_the_drivers_attributes(script):
    driver = script.driver(prepareBeforeBinding=True, watchSubsystems=["usb"], rescanSeconds=5)
    assert (driver.prepare_before_binding, driver.watch_subsystems, driver.rescan_seconds) == (True, ("usb",), 5)


@pytest.mark.parametrize(
    "keys",
    [
        {"command": []},
        {"command": "./driver.sh"},
        {"files": ["/etc/token"]},
        {"env": {"DEVLET_STATE": "/"}},
        {"watchPaths": ["dev"]},
        {"resources": ["a b"]},
        {"timeoutSeconds": {"prepare": 0}},
        {"pod": {"mounts": [{"hostPath": "lib"}]}},
        {"classOnly": ["speed"]},
    ],
)
def test_wrong_entry_is_refused_at_its_key(script, keys):
    with pytest.raises(ConfigError, match=rf"devlet.yaml:1: {next(iter(keys))}"):
        load_config(script.write(**keys))
