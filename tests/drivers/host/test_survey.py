import json

import yaml

from devlet.drivers.host.survey import example_entry, survey


def offered_nodes(discover, found):
    """The nodes of each resource under the suggested config, less VFIO's control node, which no device owns."""
    offered = discover(*(f"{each.resource}: {json.dumps(each.config)}" for each in found))
    assert all("comes without" in reason for reason in offered.reasons)
    return [
        (device.resource, tuple(node for node in offered.nodes[id].values() if node != "/dev/vfio/vfio"))
        for id, device in offered.devices.items()
    ]


def test_suggested_config_offers_each_thing_once(recorded, host, discover, caplog):
    before = set(recorded.root.rglob("*"))

    found = survey(host)

    assert {each.resource: each.nodes[-1] for each in found} == {
        "qemu-qemu-usb-serial": "/dev/ttyUSB0",
        "qemu-qemu-usb-serial-2": "/dev/ttyUSB1",
        "qemu-qemu-usb-keyboard": "/dev/hidraw0",
        "qemu-qemu-usb-audio": "/dev/snd/pcmC1D0p",
        "qemu-qemu-usb-harddrive": "/dev/bus/usb/002/002",
        "sound": "/dev/snd/pcmC0D0p",
        "gpu": "/dev/dri/renderD128",
        "nic": "/dev/vfio/20",
        "fuse": "/dev/fuse",
        "tun": "/dev/net/tun",
        "kvm": "/dev/kvm",
        "serial": "/dev/ttyS0",  # There is no UART behind ttyS1 to ttyS3.
        "video": "/dev/video0",
    }
    assert sorted(offered_nodes(discover, found)) == sorted((each.resource, each.nodes) for each in found)
    assert (caplog.records, set(recorded.root.rglob("*"))) == ([], before)


def test_twins_with_any_names_get_usable_config(recorded, host, discover):
    for port in ("1-1", "1-2.1"):
        recorded.rewrite(port, serial="0001", manufacturer="", product="CP2102 \x1b[2J")
    recorded.rewrite("1-3", manufacturer="", product="語")

    found = survey(host)

    assert {"cp2102-2j", "cp2102-2j-2", "usb-46f4-0002"} <= {each.resource for each in found}
    assert all(each.description.isprintable() for each in found)
    assert sorted(offered_nodes(discover, found)) == sorted((each.resource, each.nodes) for each in found)


def test_machine_without_sys_or_dev_has_nothing(host):
    assert survey(host) == []


def test_like_adapters_get_different_paths(recorded, host):
    paths = [each.config["ttyPath"] for each in survey(host) if "ttyPath" in each.config]
    assert len(set(paths)) == len(paths) == 2


def test_console_and_keyboard_have_a_warning_and_are_not_in_the_config(recorded, host):
    found = survey(host)
    [entry] = yaml.safe_load(example_entry(found))
    warned = {each.resource for each in found if each.warning}
    assert warned == {"serial", "qemu-qemu-usb-keyboard"}
    assert set(entry["resources"]) == {each.resource for each in found} - warned


def test_camera_has_its_name_and_a_stable_path(recorded, host):
    [camera] = (each for each in survey(host) if each.nodes == ("/dev/video0",))
    assert "vivid-000-vid-cap" in camera.description
    assert camera.config == {"path": "/dev/v4l/by-path/platform-vivid.0-video-index0", "containerPath": "/dev/video0"}


def test_node_of_a_pci_card_is_listed_once(tree, host):
    tree.insert("0000:03:00.0", "1ac1:089a", "apex_0", class_="088000", driver="apex")
    assert [(each.kind, each.resource) for each in survey(host)] == [("pci", "coral")]
