"""Discovery of the SR-IOV card that a real kernel described. tests/recordings/README.md lists its functions."""

import pytest

from dev.harness.recording import lab_recording
from devlet.agent.host import NodeHost
from devlet.drivers.network.interfaces import HostInterfaces, is_bound
from devlet.hardware.devices import pci_device
from devlet.platform.root import HostRoot
from tests.drivers.network.pretend import entry


@pytest.fixture
def host(tmp_path, kernel):
    """The interfaces come from netlink, which is not recorded, so the pretend kernel gets those that sysfs lists."""
    lab_recording().unpack(tmp_path)
    for link in sorted((tmp_path / "sys/class/net").iterdir()):
        kernel.add(link.name)
    return NodeHost("node-1", HostRoot(tmp_path), "/var/lib/driver")


def offers(host, **group):
    settings = entry(interfaces={"fast": group}).settings
    return list(HostInterfaces(host, settings).offers([]))


def test_function_with_an_interface_is_offered_and_the_one_on_vfio_is_not(host):
    [device] = offers(host, functionsOf=["enp1s0"])

    assert (device.id, device.numa_node) == ("pci-0000-01-10-0", None)
    assert device.attributes == {
        "name": "enp1s0v0",
        "kind": "hardware",
        "mtu": 1500,
        "driver": "igbvf",
        "pciAddress": "0000:01:10.0",
        "vendor": "8086",
        "product": "10ca",
        "physicalFunction": "enp1s0",
        "functionIndex": 0,
        "resource.kubernetes.io/pciBusID": "0000:01:10.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
    }


def test_virtio_interface_has_its_pci_function_and_keeps_its_id(host):
    [folder] = host.path("/sys/devices/pci0000:00").glob("*/virtio*/net/*")
    function = folder.parents[2]
    (function / "numa_node").write_text("1\n")

    [device] = offers(host, names=[folder.name])

    assert (device.id, device.numa_node) == (f"virtio-{folder.parents[1].name}", 1)
    assert device.attributes["pciAddress"] == device.attributes["resource.kubernetes.io/pciBusID"] == function.name
    assert device.attributes["resource.kubernetes.io/pcieRoot"] == "pci0000:00"
    assert [each.name for each in pci_device(host, function.name).uplinks] == [folder.name]


@pytest.mark.parametrize("port", ["pf0vf0", "c1pf0vf12", "pf0sf8", "pf0", "3"])
def test_parent_in_switchdev_mode_is_the_uplink_and_not_a_representor(host, port):
    card = host.path("/sys/bus/pci/devices/0000:01:00.0/net")
    for name, port_name in {"a_rep": port, "enp1s0": "p0"}.items():
        (card / name).mkdir(exist_ok=True)
        (card / name / "phys_port_name").write_text(f"{port_name}\n")
        (card / name / "phys_switch_id").write_text("0a1b\n")

    [device] = offers(host, functionsOf=["enp1s0"])
    [skipped] = offers(host, functionsOf=["a_rep"])

    assert (device.attributes["physicalFunction"], skipped.name) == ("enp1s0", "fast")


def test_card_is_not_offered_while_it_has_functions(host):
    [skipped] = offers(host, names=["enp1s0"])
    assert (skipped.name, skipped.reason) == ("enp1s0", "its virtual functions depend on it")


def test_function_on_vfio_is_not_expected_to_bring_an_interface_back(host):
    card = "/sys/class/net/enp1s0/device"
    assert [is_bound(host, host.resolve(f"{card}/virtfn{number}")) for number in (0, 1)] == [True, False]
