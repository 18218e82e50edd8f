"""Discovery of the SR-IOV card that a real kernel described. tests/recordings/README.md lists its functions."""

import pytest

from dev.harness.recording import lab_recording
from devlet.agent.host import NodeHost
from devlet.drivers.network.interfaces import HostInterfaces, is_bound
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
    }


def test_card_is_not_offered_while_it_has_functions(host):
    [skipped] = offers(host, names=["enp1s0"])
    assert (skipped.name, skipped.reason) == ("enp1s0", "its virtual functions depend on it")


def test_function_on_vfio_is_not_expected_to_bring_an_interface_back(host):
    card = "/sys/class/net/enp1s0/device"
    assert [is_bound(host, host.resolve(f"{card}/virtfn{number}")) for number in (0, 1)] == [True, False]
