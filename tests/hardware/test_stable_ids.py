"""Pods hold devices by ID across an upgrade, so what each driver makes of a device's own text must never change.

The expected values are literal. They were taken from the drivers at commit 63f39a2, and are not to be edited.
"""

import pytest

from dev.harness.recording import lab_recording
from devlet import Device
from devlet.agent.host import NodeHost
from devlet.config import load_config
from devlet.drivers.network import netlink
from devlet.hardware.disks import disk_named
from devlet.hardware.serials import serials_of
from devlet.platform.root import HostRoot
from tests.drivers.host.tree import Tree

ODD_TEXT = {
    "plain": b"A1\n",
    "no newline": b"A1",
    "two newlines": b"A1\n\n",
    "spaces": b" A 1  \n",
    "tab": b"A1\t\n",
    "NUL": b"A\x001\x00\n",
    "not UTF-8": b"A\xff\xe8\xaa1\n",
    "UTF-8": "A語\n".encode(),
    "blank": b"  \n",
    "empty": b"",
}
NIC = "/sys/devices/pci0000:00/0000:03:00.0"


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "host")


@pytest.fixture
def discover(tmp_path, tree, monkeypatch):
    def links():
        names = sorted(path.name for path in tree.path("/sys/class/net").iterdir())
        return [netlink.Link(index=index, name=name) for index, name in enumerate(names, 1)]

    monkeypatch.setattr(netlink, "links", links)
    monkeypatch.setattr(netlink, "addresses", dict)
    monkeypatch.setattr(netlink, "default_routes", set)

    def run(config):
        (tmp_path / "devlet.yaml").write_text(config)
        [entry] = load_config(tmp_path / "devlet.yaml")
        driver = entry.driver()
        driver.settings, driver.host = entry.settings, NodeHost("node-1", HostRoot(tree.root), "/var/lib/driver")
        return [item for item in driver.discover() if isinstance(item, Device)]

    return run


def host_config(rule):
    return f"drivers: [{{type: host, name: a.example.com, resources: {{a: {rule}}}}}]"


NETWORK = "drivers: [{type: network, name: a.example.com, interfaces: {a: {names: ['*']}}}]"
GENERIC = "devices: [{name: stick, groups: [{usb: [{vendor: '0403', product: '6001'}]}]}]"


def plug_adapter(tree, serial):
    tree.plug("1-1", "0403:6001", "ttyUSB0")
    (tree.sysfs("1-1") / "serial").write_bytes(serial)


HOST_USB = {
    "plain": ("usb-0403-A1", "A1"),
    "no newline": ("usb-0403-A1", "A1"),
    "two newlines": ("usb-0403-A1%0A", "A1\n"),
    "spaces": ("usb-0403-%20A%201%20%20", " A 1  "),
    "tab": ("usb-0403-A1%09", "A1\t"),
    "NUL": ("usb-0403-A%5Cx001%5Cx00", "A\\x001\\x00"),
    "not UTF-8": ("usb-0403-A%5Cxff%5Cxe8%5Cxaa1", "A\\xff\\xe8\\xaa1"),
    "UTF-8": ("usb-0403-A%E8%AA%9E", "A語"),
    "blank": ("usb-1-1", None),
    "empty": ("usb-1-1", None),
}


@pytest.mark.parametrize("text", ODD_TEXT)
def test_host_driver_with_a_usb_serial(tree, discover, text):
    plug_adapter(tree, ODD_TEXT[text])
    [device] = discover(host_config("{usb: {vendor: '0403'}}"))
    assert (device.id, device.attributes.get("serial")) == HOST_USB[text]
    serial_names = [name for name in device.occupies if name.startswith("serial/")]
    assert serial_names == ([] if device.id == "usb-1-1" else [f"serial/{device.id}", f"serial/{device.id}/1.0/tty"])


GENERIC_SERIAL = {
    "plain": "A1",
    "no newline": "A1",
    "two newlines": "A1\n",
    "spaces": " A 1  ",
    "tab": "A1\t",
    "NUL": "A\x001\x00",
    "not UTF-8": "A\ufffd\ufffd1",
    "UTF-8": "A語",
    "blank": "  ",
    "empty": None,
}


@pytest.mark.parametrize("text", ODD_TEXT)
def test_generic_device_plugin_with_a_usb_serial(tree, discover, text):
    plug_adapter(tree, ODD_TEXT[text])
    [device] = discover(GENERIC)
    assert device.attributes.get("serial") == GENERIC_SERIAL[text]
    # That program's ID is the SHA-1 of the copy's number and the node's path.
    assert (device.id, device.slot_ids) == ("/dev/bus/usb/001/002", ["b2958e49b5b8886594a55c1a54f780ed77ed695f"])


NETWORK_PORT = {
    "plain": ("pci-0000-03-00-0-a1", "pci/0000:03:00.0/net/A1"),
    "no newline": ("pci-0000-03-00-0-a1", "pci/0000:03:00.0/net/A1"),
    "two newlines": ("pci-0000-03-00-0-a1", "pci/0000:03:00.0/net/A1"),
    "spaces": ("pci-0000-03-00-0-a-1", "pci/0000:03:00.0/net/A 1"),
    "tab": ("pci-0000-03-00-0-a1", "pci/0000:03:00.0/net/A1"),
    "NUL": ("pci-0000-03-00-0-a-1-", "pci/0000:03:00.0/net/A\x001\x00"),
    "not UTF-8": ("pci-0000-03-00-0-a--1", "pci/0000:03:00.0/net/A\ufffd\ufffd1"),
    "UTF-8": ("pci-0000-03-00-0-a-", "pci/0000:03:00.0/net/A語"),
    "blank": ("pci-0000-03-00-0", "pci/0000:03:00.0/net/0"),
    "empty": ("pci-0000-03-00-0", "pci/0000:03:00.0/net/0"),
}


@pytest.mark.parametrize("text", ODD_TEXT)
def test_network_driver_with_a_port_name(tree, discover, text):
    tree.insert("0000:03:00.0", "8086:10ca", driver="igbvf")
    tree.path("/sys/bus/pci/drivers/igbvf").mkdir(parents=True)
    tree.link(f"{NIC}/subsystem", "../../../bus/pci")
    tree.link(f"{NIC}/net/eth1/device", "../../../0000:03:00.0")
    tree.link("/sys/class/net/eth1", f"../..{NIC.removeprefix('/sys')}/net/eth1")
    tree.path(f"{NIC}/net/eth1/phys_port_name").write_bytes(ODD_TEXT[text])
    tree.path(f"{NIC}/net/eth1/dev_port").write_text("0\n")
    [device] = discover(NETWORK)
    assert (device.id, *device.occupies) == NETWORK_PORT[text]


DISK_SERIALS = {
    "plain": ["A1"],
    "no newline": ["A1"],
    "two newlines": ["A1"],
    "spaces": ["A 1"],
    "tab": ["A1\t"],
    "NUL": ["A\x001"],
    "not UTF-8": ["A\ufffd\ufffd1"],
    "UTF-8": ["A語"],
    "blank": [],
    "empty": [],
}


@pytest.mark.parametrize("text", ODD_TEXT)
def test_disk_serial_as_the_agent_stores_it(tree, text):
    folder = tree.path("/sys/class/block/vdb")
    folder.mkdir(parents=True)
    for name, content in {"dev": b"254:16\n", "size": b"8\n", "serial": ODD_TEXT[text]}.items():
        (folder / name).write_bytes(content)
    assert serials_of(disk_named(HostRoot(tree.root), "vdb")) == DISK_SERIALS[text]


def test_iommu_group_is_offered_under_the_same_function(tree, discover):
    """In hexadecimal order the other function would come first."""
    for address in ("0000:09:00.0", "0000:0a:00.0"):
        tree.insert(address, "10ee:5000", driver="vfio-pci", group=7)
    assert discover(host_config("{pci: {driver: vfio-pci}}"))[0].id == "pci-0000:0a:00.0"
    assert discover(host_config("{path: /dev/vfio/7}"))[0].id == "pci-0000:0a:00.0/group"


CONFIGS = {
    "usb": host_config("{usb: [{vendor: '0403'}]}"),
    "usb by port": host_config("{usb: [{vendor: 46f4}, {vendor: '0627', product: '0001'}]}"),
    "pci": host_config("{pci: [{class: '03'}, {driver: vfio-pci}]}"),
    "paths": host_config("{path: [/dev/ttyUSB*, /dev/snd/*C1*, /dev/dri/*D*, /dev/vfio/20, /dev/sda, /dev/video0]}"),
    "network": NETWORK,
    "volumes": "drivers: [{type: volumes, allowedNamespaces: {'*': [a]}}]",
    "generic-device-plugin": GENERIC.replace("{vendor", "{vendor: 1d6b, product: '0002'}, {vendor"),
}
RECORDED = {
    "usb": {
        "usb-0403-A1": [
            "/dev/bus/usb/001/002",
            "/dev/ttyUSB0",
            "serial/usb-0403-A1",
            "serial/usb-0403-A1/1.0/tty",
            "usb/1-1",
            "usb/1-1/1.0/tty",
        ],
        "usb-0403-00000417": [
            "/dev/bus/usb/001/004",
            "/dev/ttyUSB1",
            "serial/usb-0403-00000417",
            "serial/usb-0403-00000417/1.0/tty",
            "usb/1-2.1",
            "usb/1-2.1/1.0/tty",
        ],
    },
    "usb by port": {
        "usb-1-2.2": [
            "/dev/bus/usb/001/005",
            "/dev/hidraw0",
            "serial/usb-0627-K1",
            "serial/usb-0627-K1/1.0/hidraw",
            "usb/1-2.2",
            "usb/1-2.2/1.0/hidraw",
        ],
        "usb-1-3": [
            "/dev/bus/usb/001/006",
            "/dev/snd/controlC1",
            "/dev/snd/pcmC1D0p",
            "serial/usb-46f4-S1",
            "serial/usb-46f4-S1/1.0/controlC",
            "serial/usb-46f4-S1/1.0/pcmCD0p",
            "usb/1-3",
            "usb/1-3/1.0/controlC",
            "usb/1-3/1.0/pcmCD0p",
        ],
        "usb-2-4": ["/dev/bus/usb/002/002", "serial/usb-46f4-D1", "usb/2-4"],
    },
    "pci": {
        "pci-0000:00:06.0": [
            "/dev/dri/card0",
            "/dev/dri/renderD128",
            "pci/0000:00:06.0",
            "pci/0000:00:06.0/card",
            "pci/0000:00:06.0/renderD",
        ],
        "pci-0000:01:10.2": ["/dev/vfio/20", "pci/0000:01:10.2", "pci/0000:01:10.2/group"],
    },
    "paths": {
        "usb-0403-A1/1.0/tty": ["/dev/ttyUSB0", "serial/usb-0403-A1/1.0/tty", "usb/1-1/1.0/tty"],
        "usb-0403-00000417/1.0/tty": ["/dev/ttyUSB1", "serial/usb-0403-00000417/1.0/tty", "usb/1-2.1/1.0/tty"],
        "usb-46f4-S1/1.0/controlC": ["/dev/snd/controlC1", "serial/usb-46f4-S1/1.0/controlC", "usb/1-3/1.0/controlC"],
        "usb-46f4-S1/1.0/pcmCD0p": ["/dev/snd/pcmC1D0p", "serial/usb-46f4-S1/1.0/pcmCD0p", "usb/1-3/1.0/pcmCD0p"],
        "pci-0000:00:06.0/renderD": ["/dev/dri/renderD128", "pci/0000:00:06.0/renderD"],
        "pci-0000:01:10.2/group": ["/dev/vfio/20", "pci/0000:01:10.2/group"],
        "usb-46f4-D1/1.0/sd": ["/dev/sda", "serial/usb-46f4-D1/1.0/sd", "usb/2-4/1.0/sd"],
        "video0": ["/dev/video0"],
    },
    "network": {
        "pci-0000-01-10-0": ["pci/0000:01:10.0/net/0"],
        "link-lo": ["net/lo"],
        "virtio-virtio2": ["pci/0000:00:03.0/net/0"],
    },
    "volumes": {
        "vol-ab12c": ["block/254:16", "pci/0000:02:00.0/block/254:16"],
        "vol-inuse": ["block/254:32", "pci/0000:03:00.0/block/254:32"],
    },
    "generic-device-plugin": {"/dev/bus/usb/001/001+/dev/bus/usb/001/002+/dev/bus/usb/001/004": []},
}


@pytest.mark.parametrize("config", CONFIGS)
def test_ids_and_hardware_names_of_the_recorded_machine(tree, discover, config):
    lab_recording().unpack(tree.root)
    assert {device.id: list(device.occupies or ()) for device in discover(CONFIGS[config])} == RECORDED[config]
