"""The public views of devices, on the recorded machine."""

import os
import shutil
from pathlib import Path

import pytest

from devlet import hardware
from devlet.platform.root import HostRoot
from tests.drivers.host.tree import Tree

CARD, FUNCTION, VFIO_FUNCTION, GPU = "0000:01:00.0", "0000:01:10.0", "0000:01:10.2", "0000:00:06.0"


def names(devices):
    return [device.name for device in devices]


def named(devices, name):
    return next(device for device in devices if device.name == name)


def test_pci_function_has_its_ids_and_standard_attributes(root):
    function = hardware.pci_device(root, FUNCTION)
    (function.folder / "numa_node").write_text("1\n")
    assert (function.vendor, function.product, function.class_code) == ("8086", "10ca", "020000")
    assert (function.driver, function.subsystem) == ("igbvf", "pci")
    assert function.standard_attributes == {
        "resource.kubernetes.io/pciBusID": FUNCTION,
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
        "resource.kubernetes.io/numaNode": 1,
    }
    assert "resource.kubernetes.io/numaNode" not in hardware.pci_device(root, GPU).standard_attributes


@pytest.mark.parametrize("address", ["0000:77:00.0", "", "..", f"../devices/{GPU}"])
def test_text_that_is_no_present_address_finds_no_function(root, address):
    assert hardware.pci_device(root, address) is None


def test_pci_addresses_sort_as_hexadecimal(tmp_path):
    addresses = ["0000:00:02.0", "0000:00:0a.0", "0000:00:14.0", "0000:00:1f.0", "c000:00:00.0", "10000:00:00.0"]
    for address in addresses:
        Tree(tmp_path).insert(address, "8086:0001")
    assert names(hardware.pci_devices(HostRoot(tmp_path))) == addresses


def test_sriov_functions_and_their_iommu_groups(root):
    card = hardware.pci_device(root, CARD)
    first, second = card.virtual_functions[0], card.virtual_functions[1]
    assert names([first, second]) == [FUNCTION, VFIO_FUNCTION]
    assert (first.physical_function, card.physical_function) == (card, None)
    assert (names(first.network_interfaces), second.network_interfaces) == (["enp1s0v0"], [])
    group = second.iommu_group
    assert (group.number, group.node, group.devices) == (20, "/dev/vfio/20", [second])


def test_usb_devices_and_their_nodes(root):
    devices = hardware.usb_devices(root)
    assert names(devices) == ["1-1", "1-2", "1-2.1", "1-2.2", "1-3", "2-4"]
    assert names(hardware.usb_devices(root, root_hubs=True)) == [*names(devices), "usb1", "usb2"]
    adapter, hub = devices[:2]
    assert (adapter.vendor, adapter.product, adapter.serial) == ("0403", "6001", "A1")
    assert (adapter.label, hub.class_code) == ("QEMU QEMU USB SERIAL", "09")
    assert adapter.nodes == [adapter.node, "/dev/ttyUSB0"] == ["/dev/bus/usb/001/002", "/dev/ttyUSB0"]
    assert [(each.name, each.driver) for each in adapter.interfaces] == [("1-1:1.0", "ftdi_sio")]
    assert {"/dev/ttyUSB1", "/dev/hidraw0", "/dev/input/event1"} <= set(hub.nodes)


def test_disks_interfaces_and_drm_nodes(root):
    disks = hardware.block_devices(root)
    disk = named(disks, "vdb")
    assert (disk.size, disk.node, disk.owner.name) == (16 * 2**20, "/dev/vdb", "0000:02:00.0")
    assert names(each for each in disks if each.is_partition) == ["vdc1"]

    root.path("/sys/class/net/bonding_masters").touch()
    interfaces = hardware.network_interfaces(root)
    assert names(interfaces) == ["enp1s0", "enp1s0v0", "lo", "uplink"]
    assert [each.device and each.device.name for each in interfaces] == [CARD, FUNCTION, None, "virtio2"]
    assert interfaces[3].owner.name == "0000:00:03.0"

    drm = [(each.node, each.owner.name) for each in hardware.drm_devices(root)]
    assert drm == [("/dev/dri/card0", GPU), ("/dev/dri/renderD128", GPU)]


@pytest.mark.parametrize(
    ("node", "owner"),
    [
        ("/dev/ttyUSB1", "1-2.1"),
        ("/dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_A1-if00-port0", "1-1"),
        ("/dev/bus/usb/001/003", "1-2"),
        ("/dev/sda", "2-4"),
        ("/dev/vdc1", "0000:03:00.0"),
        ("/dev/dri/renderD128", GPU),
        ("/dev/vfio/20", VFIO_FUNCTION),
        ("/dev/vfio/vfio", None),
        ("/dev/video0", None),
        ("/dev/absent", None),
    ],
)
def test_owner_of_a_node(root, node, owner):
    found = hardware.owner_of(root, node)
    assert (found and found.name) == owner


def test_real_node_is_found_by_its_number_and_not_its_name(root):
    class WithRealNode(HostRoot):
        def path(self, host_path):
            return Path(os.devnull) if host_path == "/dev/ttyUSB0" else super().path(host_path)

    assert hardware.device_at(WithRealNode(root.mount), "/dev/ttyUSB0").path == "/sys/devices/virtual/mem/null"


def test_udev_record_of_each_kind_of_device(root):
    tty = hardware.udev_record(root, hardware.device_at(root, "/dev/ttyUSB0"))
    assert (tty.properties["ID_SERIAL_SHORT"], tty.properties["SUBSYSTEM"], tty.tags) == ("A1", "tty", {"systemd"})
    assert "/dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_A1-if00-port0" in tty.links
    disk = hardware.udev_record(root, named(hardware.block_devices(root), "vdb"))
    assert "/dev/disk/by-id/virtio-vol-ab12c" in disk.links
    interface = hardware.udev_record(root, named(hardware.network_interfaces(root), "enp1s0"))
    assert interface.properties["ID_PATH"] == f"pci-{CARD}"
    assert hardware.udev_record(root, hardware.pci_device(root, GPU)).properties["ID_PATH"] == f"pci-{GPU}"
    shutil.rmtree(root.path("/run/udev"))
    assert hardware.udev_record(root, hardware.pci_device(root, GPU)) is None


def test_read_loses_no_byte_and_escaped_makes_it_safe(root):
    adapter = hardware.usb_devices(root)[0]
    (adapter.folder / "serial").write_bytes(b" \xff\x00\n\n")
    assert os.fsencode(adapter.read("serial")) == b" \xff\x00\n"
    assert adapter.serial == hardware.escaped(adapter.read("serial")) == " \\xff\\x00\n"


def test_device_that_has_gone(root):
    adapter = hardware.usb_devices(root)[0]
    shutil.rmtree(root.path(adapter.path))
    assert (adapter.serial, adapter.driver, adapter.nodes, adapter.interfaces) == (None, None, [], [])
    with pytest.raises(FileNotFoundError):
        _ = adapter.vendor


def test_listing_reads_no_file(root, monkeypatch):
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail(f"{path} was read"))
    for listing in ("pci_devices", "usb_devices", "block_devices", "network_interfaces", "drm_devices"):
        assert getattr(hardware, listing)(root)
