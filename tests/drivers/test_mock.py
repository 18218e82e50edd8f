from pathlib import Path

import pytest

import devlet
from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.drivers.mock.devices import part_of
from devlet.model import checks
from devlet.model.driver import has_hook
from devlet.model.errors import ConfigError
from devlet.platform.root import HostRoot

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


def test_parts_divide_their_whole_and_share_its_fault(configured):
    example = (Path(__file__).parents[2] / "examples/partitioned-gpus.yaml").read_text()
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
    ("text", "expected"),
    [
        ("    {}", "4: resources is a mapping; use a mapping, of length 1 or more"),
        ("    a:\n    my gpu:", "6: 'my gpu' cannot be a resource's name"),
        ("    a:\n      count: -1", "6: resources.a.count is '-1'; use a whole number, at least 0 and at most 10000"),
        ("    a:\n      count: 010", "6: resources.a.count is '010'"),
        ("    a: {count: 10000}\n    b.c:", "6: resources.b.c: this makes 10001 devices"),
        ("    a-b:\n    a: {partitions: {b: 2}}", "6: resources.a: its variable MOCK_A_B is also that of 'a-b'"),
        ("    a-0-b:\n    a: {partitions: {b: 2}}", "6: resources.a: two devices would have the id a-0-b-0"),
        ("    a: {count: 5000, partitions: {b: 2}}", "5: resources.a: this makes 15000 devices"),
        ("    a: {count: 5000, shares: 20}", "5: .* this makes 100000 shares"),
        ("    a:\n      partitions: {'b c': 2}", "6: resources.a.partitions.b c cannot be published"),
        ("    a:\n      partitions: {b: 0}", "6: resources.a.partitions.b is '0'"),
        ("    a:\n      numaNode: []", "6: resources.a.numaNode"),
        ("    a:\n      count: 300\n      report: {ips: ['10.0.0.{index}']}", "7: resources.a.report cannot be"),
        ("    a:\n  faults:\n    a-1: hot", "7: faults.a-1: there is no such device; ids are like 'a-0'"),
        ("    a:\n  sharePolicy: tight", "6: sharePolicy is 'tight'; use 'spread' or 'pack'"),
        ("    a-b:\n    a.b:", "6: resources.a.b: its variable MOCK_A_B is also that of 'a-b'"),
        ("    a:\n      attributes:\n        id: x", "7: resources.a.attributes.id cannot be published"),
        ("    a:\n      attributes:\n        pci-id: x", "7: resources.a.attributes.pci-id cannot be published"),
        ("    a:\n      attributes:\n        n: {index}", "7: .* starts with '{' in quotes"),
        ("    a:\n      count: 11\n      attributes:\n        s: " + "x" * 63 + "{index}", "8: .* over 64 bytes"),
        ("    a:\n      capacity:\n        memory: 80GB", "7: .* '80GB' is not a quantity"),
        ("    a:\n      attributes:\n" + "".join(f"        a{n}: 1\n" for n in range(31)), "5: .* keep at most 30"),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_on_loading(configured, text, expected):
    with pytest.raises(ConfigError, match=rf"c\.yaml:{expected}"):
        configured(MOCK + text)


def test_simple_device_plugin_file_gives_what_that_program_gives(configured):
    entry, driver, devices = configured(
        "resourceName: example.com/toy\nnumberDevicesOnNode: 2\npluginName: toys\ndeviceIDPrefix: 007\n"
        "envPrefix: TOY\nannotationPrefix: example.com/a\ndeviceFilePrefix: f\n"
    )
    assert (entry.name, entry.domain, entry.api) == ("toy.example.com", "example.com", "device-plugin")
    assert [device.id for device in devices] == ["007-node-1-0", "007-node-1-1"]
    edits = devlet.Edits(
        env={"TOY_007-node-1-1": "/dev/007-node-1-1"},
        annotations={"example.com/a-007-node-1-1": ""},
        device_nodes=[devlet.DeviceNode("/dev/f-007-node-1-1", permissions="rw")],
    )
    assert devices[1] == devlet.Device(id="007-node-1-1", resource="toy", edits=edits)
    assert not has_hook(driver, "prepare")


def test_simple_device_plugin_prefixes_are_off_when_empty_and_defaults_are_announced(configured):
    entry, _, devices = configured("resourceName: example.com/My_Toy\nenvPrefix:\nannotationPrefix: ''")
    assert devices == [devlet.Device(f"simple-device-node-1-{index}", "My_Toy") for index in range(2)]
    assert entry.name.startswith("example-com-my-toy-")
    assert [warning.partition(": ")[2] for warning in entry.warnings] == [
        "numberDevicesOnNode is not set, so it is 2",
        "deviceIDPrefix is not set, so it is 'simple-device'",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resourceName: toy", "2: 'toy' cannot be a resource's name; write it like"),
        ("resourceName: kubernetes.io/toy", "2: .* Kubernetes reserves"),
        ("numberDevicesOnNode: two", "2: numberDevicesOnNode is 'two'"),
        ("deviceIdPrefix: a", "2: unknown key 'deviceIdPrefix'; did you mean 'deviceIDPrefix'"),
        ("envPrefix: A=B", "2: envPrefix is 'A=B'"),
    ],
)
def test_mistake_in_a_simple_device_plugin_file_has_its_line(configured, text, expected):
    with pytest.raises(ConfigError, match=rf"c\.yaml:{expected}"):
        configured(f"pluginName: toys\n{text}")
