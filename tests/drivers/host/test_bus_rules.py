import errno
import os
import shutil

import pytest

ZIGBEE = "zigbee: {usb: {vendor: 0403, product: 6001}, ttyPath: /dev/zigbee}"
FIRST, SECOND = "usb-0403-A1", "usb-0403-00000417"
GPU, BOUND_FUNCTION = "0000:00:06.0", "0000:01:10.2"


def test_unquoted_ids_of_digits_match(recorded, discover):
    found = discover(
        "a: {usb: {vendor: 0403, product: 6001, serial: 00000417}}", "b: {usb: {vendor: 0627, product: 0001}}"
    )
    assert set(found.devices) == {SECOND, "usb-0627-K1"}


@pytest.mark.parametrize(
    ("port", "nodes"),
    [
        ("1-1", ["bus/usb/001/002", "ttyUSB0"]),
        ("1-2.2", ["bus/usb/001/005", "hidraw0"]),
        ("1-3", ["bus/usb/001/006", "snd/controlC1", "snd/pcmC1D0p"]),
        ("2-4", ["bus/usb/002/002"]),
    ],
    ids=["adapter", "keyboard", "speaker", "disk"],
)
def test_usb_match_brings_its_children_but_no_disk_or_input_device(recorded, discover, port, nodes):
    [found] = discover(f"a: {{usb: {{port: {port}}}}}").nodes.values()
    assert list(found) == [f"/dev/{name}" for name in nodes]


def test_usb_camera_and_modem_bring_their_own_nodes(tree, discover):
    """QEMU has neither."""
    children = ["ttyACM0", "video0", "video1", "media0"]
    raw = tree.plug("1-1", "046d:085e", *children)
    tree.plug("1-2", "1234:0001", "video2")
    assert set(discover("a: {usb: {vendor: 046d}}").nodes["usb-1-1"]) == {raw, *(f"/dev/{name}" for name in children)}


def test_hub_is_not_offered_and_nor_is_what_is_behind_it(recorded, discover):
    found = discover("a: {usb: {port: 1-2}}")
    assert not found.devices
    assert found.reasons.name(["0409:55aa", "1-2", "hub"])
    assert discover("a: {path: /dev/ttyUSB1}").devices[f"{SECOND}/1.0/tty"].attributes["port"] == "1-2.1"


def test_stick_is_not_offered_before_its_nodes_are_there(recorded, discover):
    raw = "/dev/bus/usb/001/002"
    assert discover(ZIGBEE).nodes[FIRST] == {raw: raw, "/dev/zigbee": "/dev/ttyUSB0"}
    shutil.rmtree(recorded.sysfs("1-1") / "1-1:1.0/ttyUSB0")
    recorded.remove("/dev/ttyUSB0")
    found = discover(ZIGBEE)
    assert (list(found.devices), "has no tty" in found.reasons[0]) == ([SECOND], True)
    recorded.remove(raw)
    assert discover(ZIGBEE).reasons.name(["0403:6001", "1-1", raw])


def test_sticks_with_one_serial_are_told_apart_by_port(recorded, discover):
    recorded.rewrite("1-2.1", serial="A1")
    assert list(discover(ZIGBEE).devices) == ["usb-1-1", "usb-1-2.1"]


def test_stick_without_a_serial_is_known_by_its_port(recorded, discover):
    (recorded.sysfs("1-1") / "serial").unlink()
    assert list(discover(ZIGBEE).devices) == ["usb-1-1", SECOND]


@pytest.mark.parametrize(
    ("serial", "id", "attribute"),
    [
        (b" a/../b \x1b[2J", "usb-0403-%20a%2F..%2Fb%20%1B%5B2J", " a/../b \x1b[2J"),
        (b"\xff\x00", "usb-0403-%5Cxff%5Cx00", "\\xff\\x00"),
        (b"   ", "usb-1-1", None),
        (b"s" * 126, "usb-0403-" + "s" * 126, None),
    ],
)
def test_any_serial_stays_text(recorded, discover, serial, id, attribute):
    recorded.rewrite("1-1", serial=serial)
    assert discover(ZIGBEE).devices[id].attributes.get("serial") == attribute


def test_longest_serials_still_make_distinct_ids(recorded, discover):
    for number, port in enumerate(["1-1", "1-2.1"]):
        recorded.rewrite(port, serial="語" * 125 + str(number))
    assert len(discover(ZIGBEE).devices) == 2


def test_pci_match_brings_its_nodes_and_the_standard_attributes(recorded, discover):
    rule = "gpu: {pci: {class: 03}}"
    assert discover(rule).devices[f"pci-{GPU}"].numa_node is None
    recorded.rewrite(GPU, numa_node=0)
    found = discover(rule)
    [device] = found.devices.values()
    assert (list(found.nodes[f"pci-{GPU}"]), device.numa_node) == (["/dev/dri/card0", "/dev/dri/renderD128"], 0)
    assert device.attributes == {
        "bus": "pci",
        "vendor": "1af4",
        "device": "1050",
        "class": "038000",
        "driver": "virtio-pci",
        "path": "/dev/dri/card0",
        "numaNode": 0,
        "resource.kubernetes.io/numaNode": 0,
        "resource.kubernetes.io/pciBusID": GPU,
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
    }


def test_bridge_does_not_bring_the_nodes_of_a_card_behind_it(tree, discover):
    """The recorded GPU is behind no bridge."""
    tree.insert("0000:00:01.0", "1002:1478", class_="060400", driver="pcieport")
    tree.insert("0000:03:00.0", "1002:744c", "dri/card1", driver="amdgpu", behind="0000:00:01.0")
    found = discover("gpu: {pci: {vendor: 1002}}")
    assert found.nodes == {"pci-0000:03:00.0": {"/dev/dri/card1": "/dev/dri/card1"}}
    assert found.reasons.name(["1002:1478", "0000:00:01.0", "DRM", "pcieport"])


def test_vfio_function_brings_no_node_that_sysfs_names_and_dev_lacks(recorded, discover):
    """A kernel without iommufd has the folder vfio-dev/vfio0, but makes no /dev/vfio/devices/vfio0."""
    assert (recorded.sysfs(BOUND_FUNCTION) / "vfio-dev/vfio0").is_dir()
    found = discover("nic: {pci: {vendor: 8086, device: 10ca}}")
    [device] = found.devices.values()
    assert list(found.nodes[f"pci-{BOUND_FUNCTION}"]) == ["/dev/vfio/20", "/dev/vfio/vfio"]
    assert device.attributes["resource.kubernetes.io/pcieRoot"] == "pci0000:00"
    assert found.reasons.name(["8086:10ca", "0000:01:10.0", "VFIO", "igbvf"])


def test_one_iommu_group_is_offered_once(tree, discover):
    for address, group in [("0000:03:00.0", 7), ("0000:03:00.1", 7), ("0000:04:00.0", 8)]:
        tree.insert(address, "10ee:5000", driver="vfio-pci", group=group)
    found = discover("fpga: {pci: {driver: vfio-pci}}")
    assert {id: list(nodes) for id, nodes in found.nodes.items()} == {
        "pci-0000:03:00.0": ["/dev/vfio/7", "/dev/vfio/vfio"],
        "pci-0000:04:00.0": ["/dev/vfio/8", "/dev/vfio/vfio"],
    }
    assert found.reasons.name(["pci-0000:03:00.1", "pci-0000:03:00.0"])


@pytest.mark.parametrize(
    ("match", "named"),
    [
        ("usb: {vendor: 0403, product: 6015}", ["0403:6001", "1-1", "0403:6015"]),
        ("usb: {vendor: 0403, serial: a1}", ["0403:6001", "1-1", "'A1'", "'a1'"]),
        ("usb: {vendor: 0403, port: 3-2}", ["0403:6001", "1-1", "3-2"]),
        ("usb: [{vendor: 1a6e}, {serial: x}]", ["6 USB", "1a6e:*", "'x'"]),
        ("pci: {class: 0c05, driver: i2c}", ["8086:2930", "0000:00:1f.3", "no driver", "i2c"]),
    ],
)
def test_miss_names_the_nearest_device(recorded, discover, match, named):
    assert discover(f"a: {{{match}}}").reasons.name(named)


def test_unreadable_stick_hides_no_other_and_is_not_offered_by_its_path(recorded, discover):
    (recorded.sysfs("1-1") / "serial").unlink()
    (recorded.sysfs("1-1") / "serial").mkdir()
    for rule, id in [(ZIGBEE, SECOND), ("a: {path: /dev/ttyUSB*}", f"{SECOND}/1.0/tty")]:
        found = discover(rule)
        assert list(found.devices) == [id]
        assert found.reasons.name(["1-1", os.strerror(errno.EISDIR)])


@pytest.mark.parametrize("node", ["dvb/adapter0/frontend0", "usb/lp0", "cdc-wdm0"])
@pytest.mark.parametrize("below", ["interface", "device"])
def test_usb_match_brings_any_node_that_its_driver_makes(tree, discover, node, below):
    raw = tree.plug("1-3", "2040:0265")
    (tree.bind if below == "interface" else tree.bind_to_device)("1-3", node)
    found = discover("a: {usb: {vendor: 2040}}")
    assert (list(found.nodes["usb-1-3"]), found.reasons) == ([raw, f"/dev/{node}"], [])


def test_nodes_that_are_left_out_are_named(recorded, discover):
    found = discover("a: {usb: [{port: 1-2.2}, {port: 2-4}]}")
    assert found.reasons.name(["/dev/input/event1"], ["/dev/sda", "/dev/sg0", "/dev/bsg/"])


@pytest.mark.parametrize("node", ["apex_0", "uio0"])
def test_pci_match_brings_its_drivers_nodes_but_none_that_the_host_depends_on(tree, discover, node):
    tree.insert("0000:03:00.0", "1ac1:089a", node, "i2c-3", "watchdog0", "hidraw0", "input/event1", class_="088000")
    found = discover("a: {pci: {vendor: 1ac1}}")
    assert list(found.nodes["pci-0000:03:00.0"]) == [f"/dev/{node}"]
    assert found.reasons.name(["i2c-3", "watchdog0", "hidraw0", "event1"])


def test_of_all_recorded_functions_without_drm_or_vfio_only_the_sound_card_is_offered(recorded, discover):
    """The others are disks' controllers, NICs, bridges and the USB controller."""
    matches = ", ".join(f"{{class: '{code}'}}" for code in ("01", "02", "04", "06", "0c"))
    nodes = discover(f"a: {{pci: [{matches}]}}").nodes
    assert set(nodes) == {"pci-0000:00:05.0", f"pci-{BOUND_FUNCTION}"}
    assert list(nodes["pci-0000:00:05.0"]) == [f"/dev/snd/{n}" for n in ("controlC0", "hwC0D0", "pcmC0D0c", "pcmC0D0p")]


@pytest.mark.parametrize(("vendor", "gpu_nodes"), [("1002", ["dri/card1"]), ("1002", []), ("1ed5", ["dri/card1"])])
def test_gpus_sound_function_is_offered_only_if_it_is_asked_for(tree, discover, vendor, gpu_nodes):
    tree.insert("0000:03:00.0", f"{vendor}:744c", *gpu_nodes)
    tree.insert("0000:03:00.1", f"{vendor}:ab30", "snd/controlC1", class_="040300")
    assert list(discover(f"a: {{pci: {{vendor: {vendor}}}}}").devices) == ["pci-0000:03:00.0"] * len(gpu_nodes)
    assert list(discover(f"a: {{pci: {{vendor: {vendor}, class: '04'}}}}").devices) == ["pci-0000:03:00.1"]


def test_hosts_nic_needs_more_than_its_vendor_and_comes_without_its_management_nodes(tree, discover):
    tree.insert(
        "0000:03:00.0", "15b3:101d", "infiniband/uverbs0", "fwctl/fwctl0", "ipmi0", "gpiochip0", class_="020000"
    )
    assert not discover("a: {pci: {vendor: 15b3}}").devices
    found = discover("a: {pci: {vendor: 15b3, device: 101d}}")
    assert list(found.nodes["pci-0000:03:00.0"]) == ["/dev/infiniband/uverbs0"]


def test_rdma_card_comes_with_the_connection_manager_and_without_the_fabrics_management(tree, discover):
    tree.insert(
        "0000:03:00.0", "15b3:101d", "infiniband/uverbs0", "infiniband/umad0", "infiniband/issm0", class_="0207"
    )
    tree.add("/dev/infiniband/rdma_cm")
    found = discover("a: {pci: {vendor: 15b3, device: 101d}}")
    assert list(found.nodes["pci-0000:03:00.0"]) == ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]
