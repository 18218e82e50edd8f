import json
from pathlib import Path

import pytest

import devlet
from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.drivers.mock.driver import part_of
from devlet.model import checks
from devlet.model.errors import ConfigError
from devlet.platform.root import HostRoot
from devlet.sim import Request
from tests.config.conftest import assert_names

MOCK = "drivers:\n- type: mock\n  name: a.example.com\n  resources:\n"


@pytest.fixture
def configured(tmp_path):
    def configured(text):
        (tmp_path / "c.yaml").write_text(text)
        [entry] = load_config(tmp_path / "c.yaml")
        driver = entry.driver()
        driver.settings, driver.host = entry.settings, NodeHost("node-1", HostRoot(tmp_path), "/data")
        devices = list(driver.discover())
        assert not [problem for device in devices for problem in checks.device_problems(device)]
        return entry, driver, devices

    return configured


def test_devices_are_as_configured(configured):
    attributes = "{serial: '{node}/{index}', odd: '{0} {node.x} {', fw: 1.10, id2: 0403, n: 8, ecc: true, eu: no}"
    text = f"    gpu: {{count: 2, attributes: {attributes}, capacity: {{memory: 80Gi, cores: 1.5}}, numaNode: 1}}\n"
    _, _, devices = configured(f"{MOCK}{text}    nic:\n    none: {{count: 0}}")
    assert [device.id for device in devices] == ["gpu-0", "gpu-1", "nic-0"]
    fixed = {"odd": "{0} {node.x} {", "fw": "1.10", "id2": "0403", "n": 8, "ecc": True, "eu": "no"}
    assert devices[1] == devlet.Device(
        id="gpu-1",
        resource="gpu",
        attributes={"serial": "node-1/1", **fixed},
        capacity={"memory": "80Gi", "cores": "1.5"},
        numa_node=1,
        edits=devlet.Edits(device_nodes=[devlet.DeviceNode("/dev/null", "/dev/mock/gpu-1")]),
        occupies=(),
    )


async def test_each_resource_of_an_allocation_gets_a_variable_with_its_sorted_ids(configured):
    _, driver, devices = configured(f"{MOCK}    gpu: {{count: 11}}\n    fast-nic.v2: {{}}")
    held = (devices[2], devices[11], devices[10], devices[0])
    edits = await driver.prepare(devlet.Allocation(id="a", devices=held, exclusive=held, params=None, api="dra"))
    assert edits == devlet.Edits(env={"MOCK_GPU": "gpu-0,gpu-10,gpu-2", "MOCK_FAST_NIC_V2": "fast-nic.v2-0"})


async def test_container_sees_any_parameters_as_one_line_of_json(node, configured):
    await node.start_agent(configured(f"{MOCK}    gpu: {{count: 2}}")[0])
    odd = {"LD_PRELOAD": "$(a)\n😀\0", "": [None, 1.5, {"a=b": True}]}
    parameters = {"apiVersion": "a/v1", "kind": "A", "sharing": {"count": 10}, **odd}
    request = Request("a.example.com", class_parameters={"sharing": {"count": 2, "by": "time"}}, parameters=parameters)

    env = (await node.run_pod(claims=[node.claim(request)])).main.env

    assert env.keys() == {"MOCK_GPU", "MOCK_GPU_PARAMS"}
    assert json.loads(env["MOCK_GPU_PARAMS"]) == {"sharing": {"count": 10, "by": "time"}, **odd}
    assert (await node.run_pod(limits={"a.example.com/gpu": 1})).main.env.keys() == {"MOCK_GPU"}


async def test_parameters_too_long_for_a_variable_are_refused(configured):
    _, driver, devices = configured(f"{MOCK}    gpu:")
    params = {str(n): "é" * 5000 for n in range(5)}
    with pytest.raises(devlet.Rejected, match="65536"):
        await driver.prepare(devlet.Allocation(id="a", devices=tuple(devices), exclusive=(), params=params, api="dra"))


def test_parts_divide_their_whole_and_share_its_fault(configured):
    example = (Path(__file__).parents[3] / "examples/partitioned-gpus.yaml").read_text()
    _, driver, devices = configured(f"{example}    faults: {{gpu-1: hot, gpu-2-half-0: cracked}}")
    assert (driver.fixed_resources, len(devices)) == (("gpu", "gpu-half", "gpu-quarter"), 56)
    counter = devlet.Counter("gpu-7", "parts", 4)
    assert [(d.id, d.resource, d.capacity["memory"], d.consumes) for d in devices[-7:-3]] == [
        ("gpu-7", "gpu", "80Gi", {counter: 4}),
        ("gpu-7-half-0", "gpu-half", "40Gi", {counter: 2}),
        ("gpu-7-half-1", "gpu-half", "40Gi", {counter: 2}),
        ("gpu-7-quarter-0", "gpu-quarter", "20Gi", {counter: 1}),
    ]
    assert devices[-1].attributes == {"model": "a100", "serial": "node-1-7", "whole": "gpu-7"}
    assert [device.numa_node for device in devices] == [0] * 28 + [1] * 28
    assert [device.fault for device in devices] == [None] * 7 + ["hot"] * 7 + [None, "cracked"] + [None] * 40
    thirds = [part_of(amount, 3) for amount in ("80Gi", 10, "1.5", "3e3", "1G", "1Ki", "1n", 0)]
    assert thirds == ["27306Mi", "3333m", "500m", "1000", "333M", "341", "0n", "0"]


async def test_hooks_fail_as_configured_and_prepare_shows_grants_and_reports(configured):
    text = (
        "    gpu:\n      count: 2\n      shares: 4\n      report: {data: {n: ['{node}']}, ips: ['10.0.{index}.2/24']}\n"
    )
    _, driver, devices = configured(f"{MOCK}{text}      prepare: {{failures: 2}}\n      release: {{error: stuck}}")
    reports, consumed = {}, {device.id: {"memory": 2**31, "x.io/cores": 0.25} for device in devices}
    held = {"devices": tuple(devices), "exclusive": (), "consumed": consumed, "_devlet_report": reports.__setitem__}
    allocation = devlet.Allocation(id="a", params=None, api="dra", **held)
    for count in (1, 2):
        with pytest.raises(devlet.NotYet, match=f"failure {count} of 2"):
            await driver.prepare(allocation)
    granted = {"MOCK_GPU_CAPACITY_MEMORY": "4294967296", "MOCK_GPU_CAPACITY_X_IO_CORES": "0.5"}
    assert (await driver.prepare(allocation)).env == {"MOCK_GPU": "gpu-0,gpu-1", **granted}
    assert reports["gpu-1"] == {"data": {"n": ["node-1"]}, "networkData": {"ips": ["10.0.1.2/24"]}}
    assert devices[0].shares == 4
    with pytest.raises(devlet.Rejected, match="stuck"):
        await driver.release(allocation)


@pytest.mark.parametrize(
    ("text", "line", "named"),
    [
        ("    {}", 4, ["resources", "1 or more"]),
        ("    a:\n    my gpu:", 6, ["'my gpu'", "resource's name"]),
        ("    a:\n      count: -1", 6, ["resources.a.count", "'-1'", "10000"]),
        ("    a:\n      count: 010", 6, ["resources.a.count", "'010'"]),
        ("    a: {count: 10000}\n    b.c:", 6, ["resources.b.c", "10001 devices"]),
        ("    a-b:\n    a: {partitions: {b: 2}}", 6, ["resources.a:", "MOCK_A_B", "'a-b'"]),
        ("    a-0-b:\n    a: {partitions: {b: 2}}", 6, ["resources.a:", "a-0-b-0"]),
        ("    a: {count: 5000, partitions: {b: 2}}", 5, ["resources.a:", "15000 devices"]),
        ("    a: {count: 5000, shares: 20}", 5, ["100000 shares"]),
        ("    a:\n      partitions: {'b c': 2}", 6, ["resources.a.partitions.b c"]),
        ("    a:\n      partitions: {" + "b" * 62 + ": 2}", 5, ["'a-" + "b" * 62, "63"]),
        ("    a:\n      partitions: {b: 0}", 6, ["resources.a.partitions.b", "'0'"]),
        ("    a:\n      numaNode: []", 6, ["resources.a.numaNode"]),
        ("    a:\n      count: 300\n      report: {ips: ['10.0.0.{index}']}", 7, ["resources.a.report", "10.0.0.299"]),
        ("    a:\n  faults:\n    a-1: hot", 7, ["faults.a-1", "'a-0'"]),
        ("    a:\n  sharePolicy: tight", 6, ["sharePolicy", "'tight'", "'spread'", "'pack'"]),
        ("    a-b:\n    a.b:", 6, ["resources.a.b", "MOCK_A_B", "'a-b'"]),
        ("    a:\n      attributes:\n        id: x", 7, ["resources.a.attributes.id"]),
        ("    a:\n      attributes:\n        pci-id: x", 7, ["resources.a.attributes.pci-id"]),
        ("    a:\n      attributes:\n        n: {index}", 7, ["resources.a.attributes.n", "quotes"]),
        ("    a:\n      count: 11\n      attributes:\n        s: " + "x" * 63 + "{index}", 8, ["64 bytes"]),
        ("    a:\n      capacity:\n        memory: 80GB", 7, ["resources.a.capacity.memory", "'80GB'"]),
        ("    a:\n      attributes:\n" + "".join(f"        a{n}: 1\n" for n in range(31)), 5, ["31", "30"]),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_on_loading(configured, tmp_path, text, line, named):
    with pytest.raises(ConfigError) as caught:
        configured(MOCK + text)
    assert_names(str(caught.value), f"{tmp_path}/c.yaml:{line}", named)
