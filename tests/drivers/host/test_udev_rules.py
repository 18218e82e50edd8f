import pytest

FIRST, SECOND = "usb-0403-A1/1.0/tty", "usb-0403-00000417/1.0/tty"
CAMERA = "v4l/by-path/platform-vivid.0-video-index0"


@pytest.mark.parametrize(
    ("match", "nodes"),
    [
        ("{ID_SERIAL_SHORT: 'A*', SUBSYSTEM: tty}", {FIRST: "ttyUSB0"}),
        ("{ID_SERIAL_SHORT: 00000417}", {SECOND: "ttyUSB1"}),
        ("{ID_SERIAL_SHORT: A1, SUBSYSTEM: usb}", {"usb-0403-A1": "bus/usb/001/002"}),
        ("{ID_VENDOR_ID: 0403}", {FIRST: "ttyUSB0", SECOND: "ttyUSB1"}),
        ("{ID_SERIAL_SHORT: 'none|A1'}", {FIRST: "ttyUSB0"}),
        ("[{ID_SERIAL_SHORT: A1}, {DEVNAME: /dev/ttyS0}]", {FIRST: "ttyUSB0", "ttyS0": "ttyS0"}),
        ("{DEVLINKS: '/dev/serial/by-id/*_A1-*'}", {FIRST: "ttyUSB0"}),
        ("{DEVPATH: '/devices/platform/*', TAGS: uaccess, SUBSYSTEM: video4linux}", {CAMERA: "video0"}),
        ("{ID_SERIAL: vol-ab12c, SUBSYSTEM: block}", {"disk/by-id/virtio-vol-ab12c": "vdb"}),
    ],
)
def test_each_matching_node_is_a_device_with_a_stable_id_and_the_kernels_name(recorded, discover, match, nodes):
    found = discover(f"a: {{udev: {match}}}")
    assert (found.nodes, found.reasons) == ({id: {f"/dev/{node}": f"/dev/{node}"} for id, node in nodes.items()}, [])


@pytest.mark.parametrize(
    "match", ["ID_SERIAL: vol-ab12c", "ID_VENDOR_ID: 0627", "DEVNAME: /dev/hidraw0, SUBSYSTEM: '*'"]
)
def test_disk_or_keyboard_needs_its_subsystem_named(recorded, discover, match):
    found = discover(f"a: {{udev: {{{match}}}}}")
    assert not found.devices
    assert all("SUBSYSTEM" in reason for reason in found.reasons)


def test_hub_is_not_offered(recorded, discover):
    found = discover("a: {udev: {SUBSYSTEM: usb, ID_VENDOR_ID: '1d6b|0409'}}")
    assert (found.devices, len(found.reasons)) == ({}, 3)


@pytest.mark.parametrize("change", [{"serial": "B2"}, {"idProduct": "6015"}])
def test_record_of_an_earlier_adapter_does_not_match_the_one_that_took_its_number(recorded, discover, change):
    recorded.rewrite("1-1", **change)
    found = discover("a: {udev: {ID_SERIAL_SHORT: A1, SUBSYSTEM: tty}}")
    assert not found.devices
    assert found.reasons.name(["/dev/ttyUSB0", "udev"])


def test_record_made_on_another_port_does_not_match(recorded, discover):
    record = recorded.path("/run/udev/data/c188:0")
    record.write_text(record.read_text().replace("-usb-0:1:", "-usb-0:4:"))
    assert not discover("a: {udev: {ID_PATH: '*-usb-0:4:*', SUBSYSTEM: tty}}").devices


def test_miss_names_the_nearest_node(recorded, discover):
    assert discover("a: {udev: {SUBSYSTEM: tty, ID_SERIAL_SHORT: a1}}").reasons.name(["ttyUSB0", "'A1'", "'a1'"])


def test_node_without_udev_says_so_and_the_database_is_mounted_and_watched(discover):
    found = discover("a: {udev: {SUBSYSTEM: tty}}")
    assert found.reasons.name(["/run/udev/data"])
    assert "/run/udev/data" in found.driver.watch_paths
    assert "/run/udev" in [mount.host_path for mount in found.driver.manifests().mounts]


@pytest.mark.parametrize("rule", ["udev: {ID_SERIAL_SHORT: A1}", "usb: {serial: A1}", "path: /dev/ttyUSB0"])
def test_any_rule_publishes_the_operators_attributes(recorded, discover, rule):
    own = "{room: cellar, floor: -1, spare: true, rev: 1.10, tag: '7', example.com/rack: a}"
    [device] = discover(f"a: {{{rule}, attributes: {own}}}").devices.values()
    expected = {"room": "cellar", "floor": -1, "spare": True, "rev": "1.10", "tag": "7", "example.com/rack": "a"}
    assert device.attributes.items() >= {**expected, "serial": "A1"}.items()
