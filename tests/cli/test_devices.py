import json
import os

import pytest

from dev.harness.fake_gpus import FakeGpus

DRIVER = """
import logging, devlet

class Radio(devlet.Driver):
    name = "radio.example.com"
    fixed_resources = ["radio", "spare"]

    def start(self):
        assert self.host.directory

    def monitor(self):
        open(self.host.path("/monitored"), "w").close()

    def discover(self):
        logging.warning("the firmware is old")
        edits = devlet.Edits({"BAND": "2\\x1b[2J"}, [devlet.DeviceNode("/dev/ttyUSB0", "/dev/radio")])
        yield devlet.Device("r0", "radio", shares=2, edits=edits)
        yield devlet.Skipped("r1", "it has no antenna")

class Broken(Radio):
    def discover(self):
        raise OSError("no bus")
"""


@pytest.fixture
def host(tmp_path):
    (tmp_path / "radio.py").write_text(DRIVER)
    (tmp_path / "host/dev").mkdir(parents=True)
    os.mkfifo(tmp_path / "host/dev/ttyUSB0")
    (tmp_path / "host/dev/ttyUSB0").chmod(0o660)
    return tmp_path / "host"


async def test_dry_run_shows_what_a_container_gets_and_what_is_left_out_and_changes_nothing(devlet, host):
    before = set(host.rglob("*"))

    text = (await devlet("devices", f"{host.parent}/radio.py:Radio", f"--host-root={host}")).out

    assert r"/dev/radio (from /dev/ttyUSB0), BAND=2\x1b[2J" in text
    assert "radio.example.com/radio: 2\nradio.example.com/spare: 0\n" in text
    assert "not offered: r1: it has no antenna" in text
    assert "the firmware is old" in text
    assert 'mode: "0666"' in text
    assert f"supplementalGroups: [{(host / 'dev/ttyUSB0').stat().st_gid}]" in text
    assert set(host.rglob("*")) == before


async def test_driver_that_cannot_discover_is_a_finding_and_hides_no_other(devlet, host):
    config = host.parent / "devlet.yaml"
    config.write_text("drivers: [{type: 'radio.py:Broken', name: broken.example.com}, {type: 'radio.py:Radio'}]")

    finished = await devlet("devices", f"--config={config}", f"--host-root={host}", "-o", "json")

    broken, sound = json.loads(finished.out)["drivers"]
    assert (finished.status, broken["error"], sound["resources"]) == (1, "OSError: no bus", {"radio": 2, "spare": 0})


async def test_config_that_the_survey_prints_offers_what_it_lists(devlet, host):
    os.mkfifo(host / "dev/fuse")
    survey = (await devlet("devices", f"--host-root={host}")).out
    config = host.parent / "devlet.yaml"
    config.write_text(survey[survey.index("# Save this") :])

    [driver] = json.loads((await devlet("devices", f"--config={config}", f"--host-root={host}", "-o", "json")).out)[
        "drivers"
    ]

    assert {node["hostPath"] for device in driver["devices"] for node in device["deviceNodes"]} >= {"/dev/fuse"}
    assert all(driver["resources"].values())


async def test_survey_lists_each_gpu_once(devlet, host):
    tree = FakeGpus(host, os.mkfifo)
    tree.intel()
    tree.amd(partitions=2)
    found = json.loads((await devlet("devices", f"--host-root={host}", "-o", "json")).out)["found"]
    assert [each["kind"] for each in found if "/dev/dri/" in str(each["nodes"])] == ["gpu", "gpu"]


async def test_notes_cover_the_nodes_in_a_folder_and_the_console(devlet, host):
    (host / "sys/class/tty/console").mkdir(parents=True)
    (host / "sys/class/tty/console/active").write_text("tty0 ttyUSB0\n")
    (host / "dev/dri/by-path").mkdir(parents=True)
    os.mkfifo(node := host / "dev/dri/renderD128")
    node.chmod(0o660)
    config = host.parent / "devlet.yaml"
    resources = "{a: {path: /dev/dri, containerPath: /dev/gpu}, b: {path: /dev/ttyUSB0}}"
    config.write_text(f"drivers: [{{type: host, name: a.example.com, resources: {resources}}}]")

    finished = await devlet("devices", f"--config={config}", f"--host-root={host}", "-o", "json")

    [note], [console, _] = (device["notes"] for device in json.loads(finished.out)["drivers"][0]["devices"])
    assert f"[{node.stat().st_gid}]" in note
    assert note.count("/dev/") == note.count("/dev/gpu/renderD128") == 1
    assert "console" in console


@pytest.mark.parametrize(("content", "is_running_host", "offered"), [("", False, 1), ("text", False, 0), ("", True, 0)])
async def test_only_a_blank_file_in_a_copy_of_a_host_counts_as_a_device_node(
    devlet, host, content, is_running_host, offered
):
    (host / "dev/ttyUSB0").unlink()
    (host / "dev/ttyUSB0").write_text(content)
    root = f"--host-root={host}"
    if is_running_host:
        root = "--host-root=/"
        source = DRIVER.replace('"/dev/ttyUSB0"', repr(str(host / "dev/ttyUSB0")))
        (host.parent / "radio.py").write_text(source)

    text = (await devlet("devices", f"{host.parent}/radio.py:Radio", root)).out

    assert f"radio.example.com/radio: {2 * offered}" in text
    assert ("blank files" in text) == bool(offered)
