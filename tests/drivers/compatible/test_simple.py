import pytest

import devlet
from devlet.agent.dryrun import DryHost
from devlet.model.driver import DriverTraits
from devlet.platform.root import HostRoot


@pytest.fixture
def configured(load, tmp_path):
    def configured(text):
        [entry] = load(text)
        driver = entry.unbound_driver()
        driver.host = DryHost("node-1", HostRoot(tmp_path), "/")
        return entry, driver, list(driver.discover())

    return configured


def test_file_gives_what_the_original_gives(configured):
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
    assert "prepare" not in DriverTraits.of(type(driver)).hooks


def test_prefixes_are_off_when_empty_and_defaults_are_announced(configured):
    entry, _, devices = configured("resourceName: example.com/My_Toy\nenvPrefix:\nannotationPrefix: ''")
    assert devices == [devlet.Device(f"simple-device-node-1-{index}", "My_Toy") for index in range(2)]
    assert entry.name.startswith("example-com-my-toy-")
    count, prefix = entry.warnings
    assert "numberDevicesOnNode" in count and count.endswith(" 2")
    assert "deviceIDPrefix" in prefix and prefix.endswith(" 'simple-device'")
