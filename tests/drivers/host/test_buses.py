import pytest

ZIGBEE = "zigbee: {usb: {vendor: 10c4, product: ea60}, ttyPath: /dev/zigbee}"


def test_unquoted_ids_of_digits_match(tree, discover):
    tree.plug("1-1", "0bda:2838", serial="00000417")
    tree.plug("1-2", "0403:6001")
    found = discover("a: {usb: {vendor: 0bda, product: 2838, serial: 00000417}}", "b: {usb: {vendor: 0403}}")
    assert set(found.devices) == {"usb-0bda-00000417", "usb-1-2"}


def test_usb_match_brings_its_children_but_no_disk(tree, discover):
    children = ["ttyACM0", "video0", "video1", "media0", "hidraw2", "snd/controlC1", "snd/pcmC1D0c"]
    raw = tree.plug("1-1", "046d:085e", *children, "sda")
    tree.plug("1-2", "1234:0001", "video2")
    assert set(discover("a: {usb: {vendor: 046d}}").nodes["usb-1-1"]) == {raw, *(f"/dev/{name}" for name in children)}


def test_hub_is_not_offered_and_nor_is_what_is_behind_it(tree, discover):
    tree.plug("1-1", "1a40:0101", hub=True)
    tree.plug("1-1.2", "10c4:ea60", "ttyUSB0")
    found = discover("a: {usb: {port: 1-1}}")
    assert (found.devices, found.reasons) == ({}, ["1a40:0101 on port 1-1 is a hub; match the devices behind it"])
    assert list(discover("a: {path: /dev/ttyUSB0}").devices) == ["usb-1-1.2/1.0/tty"]


def test_stick_is_not_offered_before_its_nodes_are_there(tree, discover):
    raw = tree.plug("3-1", "10c4:ea60")
    assert (discover(ZIGBEE).devices, "has no tty" in discover(ZIGBEE).reasons[0]) == ({}, True)
    tree.bind("3-1", "ttyUSB0")
    assert discover(ZIGBEE).nodes == {"usb-3-1": {raw: raw, "/dev/zigbee": "/dev/ttyUSB0"}}
    tree.remove(raw)
    assert discover(ZIGBEE).reasons == [f"10c4:ea60 on port 3-1 has no {raw} yet"]


def test_sticks_with_one_serial_are_told_apart_by_port(tree, discover):
    tree.plug("3-1", "10c4:ea60", "ttyUSB0", serial="0001")
    tree.plug("3-2", "10c4:ea60", "ttyUSB1", serial="0001")
    assert list(discover(ZIGBEE).devices) == ["usb-3-1", "usb-3-2"]


@pytest.mark.parametrize(
    ("serial", "id", "attribute"),
    [
        (b" a/../b \x1b[2J", "usb-10c4-%20a%2F..%2Fb%20%1B%5B2J", " a/../b \x1b[2J"),
        (b"\xff\x00", "usb-10c4-%5Cxff%5Cx00", "\\xff\\x00"),
        (b"   ", "usb-3-1", None),
        (b"s" * 126, "usb-10c4-" + "s" * 126, None),
    ],
)
def test_any_serial_stays_text(tree, discover, serial, id, attribute):
    tree.plug("3-1", "10c4:ea60", "ttyUSB0", serial=serial)
    assert discover(ZIGBEE).devices[id].attributes.get("serial") == attribute


def test_longest_serials_still_make_distinct_ids(tree, discover):
    for number in (1, 2):
        tree.plug(f"3-{number}", "10c4:ea60", f"ttyUSB{number}", serial="語" * 125 + str(number))
    assert len(discover(ZIGBEE).devices) == 2


def test_pci_match_brings_its_nodes_and_the_standard_attributes(tree, discover):
    tree.insert("0000:00:01.0", "1002:1478", class_="060400", driver="pcieport")
    tree.insert(
        "0000:03:00.0", "1002:744c", "dri/card1", "dri/renderD128", driver="amdgpu", numa_node=0, behind="0000:00:01.0"
    )
    found = discover("gpu: {pci: {vendor: 1002}}")
    [device] = found.devices.values()
    assert (list(found.nodes["pci-0000:03:00.0"]), device.numa_node) == (["/dev/dri/card1", "/dev/dri/renderD128"], 0)
    assert device.attributes == {
        "bus": "pci",
        "vendor": "1002",
        "device": "744c",
        "class": "030000",
        "driver": "amdgpu",
        "path": "/dev/dri/card1",
        "numaNode": 0,
        "resource.kubernetes.io/numaNode": 0,
        "resource.kubernetes.io/pciBusID": "0000:03:00.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
    }
    assert found.reasons == ["1002:1478 at 0000:00:01.0 has no DRM, accel or VFIO node; its driver is pcieport"]


def test_one_iommu_group_is_offered_once(tree, discover):
    for address, group in [("0000:03:00.0", 7), ("0000:03:00.1", 7), ("0000:04:00.0", 8)]:
        tree.insert(address, "10ee:5000", driver="vfio-pci", group=group)
    found = discover("fpga: {pci: {driver: vfio-pci}}")
    assert {id: list(nodes) for id, nodes in found.nodes.items()} == {
        "pci-0000:03:00.0": ["/dev/vfio/7", "/dev/vfio/vfio"],
        "pci-0000:04:00.0": ["/dev/vfio/8", "/dev/vfio/vfio"],
    }
    assert found.reasons == ["pci-0000:03:00.1 is not offered, as pci-0000:03:00.0 has one of its nodes"]


@pytest.mark.parametrize(
    ("match", "reason"),
    [
        ("usb: {vendor: 0403, product: 6001}", "0403:6015 is on port 3-1; the config asks for 0403:6001"),
        ("usb: {vendor: 0403, serial: a1}", "0403:6015 on port 3-1 has serial 'A1'; the config asks for serial 'a1'"),
        ("usb: {vendor: 0403, port: 3-2}", "0403:6015 is on port 3-1; the config asks for port 3-2"),
        ("usb: [{vendor: 1a6e}, {serial: x}]", "none of this node's 2 USB devices is 1a6e:* or serial 'x'"),
        ("pci: {class: 12, driver: xocl}", "10ee:5000 at 0000:03:00.0 has no driver; the config asks for driver xocl"),
    ],
)
def test_miss_names_the_nearest_device(tree, discover, match, reason):
    tree.plug("3-1", "0403:6015", serial="A1")
    tree.plug("3-2", "046d:085e")
    tree.insert("0000:03:00.0", "10ee:5000", class_="120000")
    assert discover(f"a: {{{match}}}").reasons == [reason]


def test_unreadable_stick_hides_no_other_and_is_not_offered_by_its_path(tree, discover):
    tree.plug("3-1", "10c4:ea60", "ttyUSB0", serial="A")
    tree.plug("3-2", "10c4:ea60", "ttyUSB1", serial="B")
    (tree.sysfs("3-1") / "serial").unlink()
    (tree.sysfs("3-1") / "serial").mkdir()
    for rule, id in [(ZIGBEE, "usb-10c4-B"), ("a: {path: /dev/ttyUSB*}", "usb-10c4-B/1.0/tty")]:
        found = discover(rule)
        assert (list(found.devices), found.reasons) == ([id], ["the device on port 3-1 cannot be read: Is a directory"])
