import json

import pytest
import yaml
from click.testing import CliRunner

from devlet.cli.app import app
from devlet.testing import PodFailure, SimulatedNode, Unschedulable
from tests.cdi_specs import KIND, device, spec

NAME = "npu.example.com"
NPU = f"{NAME}/npu"
FILE = "/var/run/cdi/npu.json"
NODES = "npu0 npu1 npu0-admin ctl nvidia0 nvidia1 nvidiactl nvidia-caps/nvidia-cap1 nvidia-caps/nvidia-cap2"
TWO = spec(device("0", "npu0", "ctl"), device("1", "npu1", "ctl"))
MIG = [device(f"0:{n}", "nvidia0", f"nvidia-caps/nvidia-cap{n + 1}") for n in (0, 1)]


@pytest.fixture
def kit():
    with SimulatedNode() as kit:
        for name in NODES.split():
            kit.write(f"/dev/{name}")
        yield kit


def start(kit, text, *others, **rule):
    kit.write(FILE, text)
    own = {"type": "cdi", "name": NAME, "resources": {"npu": {"kind": KIND, **rule}}}
    kit.write("/devlet.yaml", json.dumps({"drivers": [own, *others]}))
    kit.start_config(kit.path("/devlet.yaml"))


def offered(kit):
    return sorted(id.removeprefix(f"{KIND}=") for id in kit.healthy(NPU))


def host_entry(path):
    return {"type": "host", "name": "host.example.com", "resources": {"raw": {"path": path}}}


CASES = {
    "aliases": ([device(n, f"npu{n[-1]}") for n in ("0", "1", "ID-0", "ID-1")], ["ID-0", "ID-1"]),
    "all of one": ([device("all", "npu0"), device("0", "npu0")], ["0"]),
    "all of a sort": ([device("npu:all", "npu0"), device("npu0", "npu0")], ["npu0"]),
    "only all": ([device("all", "npu0")], []),
    "group": ([device("both", "npu0", "npu1"), device("0", "npu0"), device("1", "npu1")], ["0", "1"]),
    "control node": (json.loads(TWO)["devices"], ["0", "1"]),
    "chosen by variable": ([device(n, "ctl", env=[f"CORE={n}"]) for n in "01"], ["0", "1"]),
    "no nodes": ([device(n, env=[f"CORE={n}"]) for n in "01"], ["0", "1"]),
    "two views": ([device("0", "npu0"), device("0-admin", "npu0", "npu0-admin")], ["0-admin"]),
    "MIG": ([*MIG, device("1", "nvidia1"), device("all", "nvidia0", "nvidia1")], ["0:0", "0:1", "1"]),
    "MIG and its GPU": ([*MIG, device("0", "nvidia0", "ctl")], ["0:0", "0:1"]),
    "missing node": ([device("0", "npu0"), device("7", "npu7")], ["0"]),
    "disk": ([device("0", {"path": "/dev/sda", "type": "b", "major": 8})], []),
}


@pytest.mark.parametrize("case", CASES)
def test_each_piece_of_hardware_is_one_device_and_all_can_be_held(kit, case):
    devices, expected = CASES[case]
    start(kit, spec(*devices))
    assert offered(kit) == expected
    for _ in expected:
        kit.run_pod(limits={NPU: 1})
    assert offered(kit) == expected


def test_glob_matches_any_name_and_shares_go_through_both_apis(kit):
    start(kit, spec(*CASES["aliases"][0], containerEdits={"env": ["VENDOR=1"]}), name="1", shares=2)
    for pod in (kit.run_pod(limits={NPU: 1}), kit.run_pod(claims=[kit.claim()])):
        assert (pod.device_nodes, pod.env["VENDOR"]) == ({"/dev/npu1": "/dev/npu1"}, "1")
    with pytest.raises(Unschedulable):
        kit.run_pod(claims=[kit.claim()])


@pytest.mark.parametrize(
    ("text", "path", "blocked"),
    [(TWO, "/dev/npu0", True), (TWO, "/dev/npu1", False), (TWO, "/dev/ctl", False), (spec(*MIG), "/dev/nvidia0", True)],
    ids=["own", "other", "control", "parent"],
)
def test_held_device_keeps_only_its_hardware_from_a_host_entry(kit, text, path, blocked):
    start(kit, text, host_entry(path), name="0*")
    kit.run_pod(limits={NPU: 1})
    assert bool(kit.healthy("host.example.com/raw")) != blocked


def test_nvidia_node_occupies_its_pci_function(kit):
    kit.write("/proc/driver/nvidia/gpus/0000:3b:00.0/information", "Model: \t X\nDevice Minor: \t 1\n")
    start(kit, spec(device("0", "nvidia1"), containerEdits={"deviceNodes": [{"path": "/dev/nvidiactl"}]}))
    [found] = kit.driver.discover()
    assert set(found.occupies) == {"pci/0000:3b:00.0", "char/195:1", "/dev/nvidia1", f"cdi/{KIND}=0"}


def test_file_that_is_written_in_place_is_followed_before_the_next_rescan(kit):
    start(kit, spec(device("0", "npu0")))
    kit.advance(2)
    kit.write(FILE, TWO)
    kit.wait_until(lambda: offered(kit) == ["0", "1"], 10)


def hold(kit, api):
    return kit.run_pod(limits={NPU: 1}) if api == "limit" else kit.run_pod(claims=[kit.claim()])


@pytest.mark.parametrize("api", ["limit", "claim"])
def test_held_device_outlasts_a_broken_file_and_a_restart_of_the_agent(kit, api):
    start(kit, TWO)
    pod = hold(kit, api)
    nodes = pod.device_nodes
    kit.write(FILE, TWO[:60])
    kit.wait_until(lambda: len(offered(kit)) == (api == "limit"))
    kit.crash_agent()
    kit.start_agent()
    assert [each.fault for each in kit.driver.discover() if hasattr(each, "id")] == [None]

    kit.write(FILE, TWO)
    kit.wait_until(lambda: len(offered(kit)) == 1 + (api == "limit"))
    pod.restart_container()
    assert pod.device_nodes == nodes


@pytest.mark.parametrize("api", ["limit", "claim"])
def test_index_that_moves_gives_neither_the_holder_other_hardware_nor_its_hardware_to_another(kit, api):
    start(kit, TWO)
    pod = hold(kit, api)
    kit.write(FILE, spec(device("0", "npu1", "ctl"), device("1", "npu0", "ctl")))
    kit.wait_until(lambda: not offered(kit))
    with pytest.raises(PodFailure, match=r"npu\.json"):
        pod.restart_container()

    pod.delete()
    kit.wait_until(lambda: offered(kit) == ["0", "1"])


def test_held_device_keeps_its_id_when_it_gains_a_better_name(kit):
    start(kit, spec(device("0", "npu0")))
    kit.run_pod(limits={NPU: 1})
    kit.write(FILE, spec(*CASES["aliases"][0]))
    kit.wait_until(lambda: offered(kit) == ["0", "ID-1"])


def test_config_that_the_survey_prints_offers_the_devices(kit):
    kit.write(FILE, TWO)
    kit.write("/etc/cdi/broken.json", "{")
    command = ["devices", "--node-name=a", f"--host-root={kit.path('/')}"]
    printed = CliRunner().invoke(app, command).output
    assert "/etc/cdi/broken.json" in printed
    kit.write("/devlet.yaml", printed[printed.index("drivers:") :])

    report = CliRunner().invoke(app, [*command, f"--config={kit.path('/devlet.yaml')}", "-o", "json"]).stdout
    [found] = (each["devices"] for each in json.loads(report)["drivers"] if each["name"] == "cdi.example.com")
    assert [each["cdiDevices"] for each in found] == [[f"{KIND}=0"], [f"{KIND}=1"]]


def test_agent_that_serves_only_limits_can_read_the_specs_and_write_its_guard(tmp_path):
    entry = {"type": "cdi", "name": NAME, "api": "device-plugin", "resources": {"npu": {"kind": KIND}}}
    (config := tmp_path / "devlet.yaml").write_text(json.dumps({"drivers": [entry]}))
    printed = CliRunner().invoke(app, ["manifests", "--config", str(config), "--image", "devlet"]).stdout
    [pod] = (each["spec"]["template"]["spec"] for each in yaml.safe_load_all(printed) if each["kind"] == "DaemonSet")
    read_only = {each["mountPath"]: each.get("readOnly", False) for each in pod["containers"][0]["volumeMounts"]}
    assert (read_only["/host/etc/cdi"], read_only["/host/var/run/cdi"]) == (True, False)
