import pytest

import devlet

VIDEO = "video: {group: [/dev/dri/card*, /dev/dri/renderD*]}"


def test_each_match_is_a_device(recorded, discover):
    found = discover("a: {path: [/dev/video*, '/dev/ttyS[01]', /dev/cu.*]}", "fuse: {path: /dev/fuse, shares: 9}")
    assert {id: (device.resource, device.shares) for id, device in found.devices.items()} == {
        "video0": ("a", 1),
        "ttyS0": ("a", 1),
        "ttyS1": ("a", 1),
        "fuse@fuse": ("fuse", 9),
    }
    assert found.reasons.name(["/dev/cu.*"])


def test_container_gets_what_the_rule_says(recorded, discover):
    recorded.add("/opt/firmware/a.bin")
    mounts = "[{path: /opt/firmware, containerPath: /fw, readOnly: true}, {path: /opt/extra, optional: true}]"
    found = discover(
        f"a: {{path: /dev/video*, containerPath: /dev/r/, permissions: r, env: {{A: b}}, mounts: {mounts}}}"
    )
    assert found.devices["video0"].edits == devlet.Edits(
        {"A": "b"},
        [devlet.DeviceNode("/dev/video0", "/dev/r/video0", permissions="r")],
        [devlet.Mount("/opt/firmware", "/fw", read_only=True)],
    )


def test_mounts_alone_make_devices(tree, discover):
    tree.add("/mnt/a/file", "/mnt/b/file")
    found = discover("scratch: {mounts: [{path: /mnt/*, containerPath: /scratch}]}")
    mounts = [device.edits.mounts for device in found.devices.values()]
    assert mounts == [(devlet.Mount("/mnt/a", "/scratch"),), (devlet.Mount("/mnt/b", "/scratch"),)]


def test_link_keeps_its_name_in_the_container_and_is_followed_as_the_host_would(tree, discover):
    tree.add("/dev/real/ttyS0")
    tree.link("/dev/ports", "/dev/real")
    tree.link("/dev/real/loop", "loop")
    tree.link("/dev/real/dangling", "/dev/none")
    tree.link("/dev/real/twin", "ttyS0")
    assert discover("a: {path: /dev/ports/*}").nodes == {"ports/ttyS0": {"/dev/ports/ttyS0": "/dev/real/ttyS0"}}


@pytest.mark.parametrize(
    ("path", "nodes"),
    [
        ("/dev/ttyUSB*", {"usb-0403-A1/1.0/tty": "ttyUSB0", "usb-0403-00000417/1.0/tty": "ttyUSB1"}),
        ("/dev/serial/by-*/*", {"usb-0403-A1/1.0/tty": "ttyUSB0", "usb-0403-00000417/1.0/tty": "ttyUSB1"}),
        ("/dev/snd/by-id/*", {"usb-46f4-S1/1.0/controlC": "snd/controlC1"}),
        ("/dev/dri/by-path/*-render", {"pci-0000:00:06.0/renderD": "dri/renderD128"}),
        ("/dev/v4l/by-path/*", {"v4l/by-path/platform-vivid.0-video-index0": "video0"}),
    ],
)
def test_path_or_udev_link_has_the_id_of_its_hardware(recorded, discover, path, nodes):
    found = discover(f"a: {{path: {path}, containerPath: /dev/it}}")
    assert found.nodes == {id: {"/dev/it": f"/dev/{node}"} for id, node in nodes.items()}


def test_each_port_of_a_double_adapter_keeps_its_id_across_a_replug(tree, discover):
    tree.plug("3-1", "0403:6010", "ttyUSB9", "ttyUSB10", serial="A1")
    tree.plug("3-2", "1a86:7523", "ttyUSB0")
    before = discover("serial: {path: /dev/ttyUSB*, containerPath: /dev/port}").nodes
    tree.unplug("3-1")
    tree.plug("1-4", "0403:6010", "ttyUSB1", "ttyUSB2", serial="A1")
    after = discover("serial: {path: /dev/ttyUSB*, containerPath: /dev/port}").nodes

    assert list(before) == list(after) == ["usb-3-2/1.0/tty", "usb-0403-A1/1.0/tty", "usb-0403-A1/1.0/tty-1"]
    assert [nodes["/dev/port"] for nodes in before.values()] == ["/dev/ttyUSB0", "/dev/ttyUSB9", "/dev/ttyUSB10"]
    assert [nodes["/dev/port"] for nodes in after.values()] == ["/dev/ttyUSB0", "/dev/ttyUSB1", "/dev/ttyUSB2"]


def test_group_pairs_by_position(tree, discover):
    tree.add("/dev/in2", "/dev/in10", "/dev/in11", "/dev/out2", "/dev/out10", "/dev/ctl", "/dev/aux0")
    members = "[{path: /dev/aux*, optional: true}, /dev/in*, /dev/out*, {path: /dev/ctl, shared: true}]"
    found = discover(f"a: {{group: {members}}}")
    assert {id: list(nodes) for id, nodes in found.nodes.items()} == {
        "in2": ["/dev/in2", "/dev/aux0", "/dev/out2", "/dev/ctl"],
        "in10": ["/dev/in10", "/dev/out10", "/dev/ctl"],
    }
    assert found.reasons.name(["/dev/in11", "/dev/out*"])


def test_group_never_pairs_one_cards_node_with_anothers(recorded, discover):
    recorded.insert("0000:08:00.0", "1a03:2000", "dri/card1")
    recorded.insert("0000:09:00.0", "8086:56a0", "dri/card2", "dri/renderD129")
    found = discover(VIDEO)
    assert [list(nodes) for nodes in found.nodes.values()] == [
        ["/dev/dri/card0", "/dev/dri/renderD128"],
        ["/dev/dri/card2", "/dev/dri/renderD129"],
    ]
    assert found.reasons.name(["/dev/dri/card1", "/dev/dri/renderD*"])


def test_group_of_absent_optional_members_is_no_device(discover):
    found = discover("a: {group: [{path: /dev/a/b, optional: true}]}")
    assert not found.devices
    assert found.reasons.name(["/dev/a/b", "folder /dev/a"])


def test_miss_names_what_is_there(recorded, discover):
    recorded.link("/dev/meter", "ttyUSB7")
    assert discover("a: {path: [/dev/vidoe*, /dev/meter, /dev/serial/by-id]}").reasons.name(
        ["/dev/vidoe*", "/dev/video0"], ["/dev/meter", "link"], ["/dev/serial/by-id/*"]
    )


def test_every_folder_that_a_match_depends_on_is_watched(recorded, discover):
    driver = discover("a: {path: [/dev/v4l/*/*index0, /dev/snd, /dev/dri/by-path/*-card, /dev/not/yet]}").driver
    assert set(driver.watch_paths) >= {"/dev/v4l", "/dev/v4l/by-path", "/dev/snd/by-id", "/dev/dri", "/dev/not"}
    assert driver.fixed_resources == ("a",)


def names(found):
    return {id: [node.rpartition("/")[2] for node in nodes] for id, nodes in found.nodes.items()}


@pytest.mark.parametrize("bus", ["pci", "platform"])
def test_capture_recipe_passes_over_a_card_that_cannot_record(tree, discover, bus):
    cards = [("snd/controlC0", "snd/pcmC0D3p"), ("snd/controlC1", "snd/pcmC1D0c")]
    for number, nodes in enumerate(cards):
        if bus == "pci":
            tree.insert(f"0000:00:0{number}.0", "8086:0c0c", *nodes, class_="040300")
        else:
            tree.add(*(f"/dev/{node}" for node in nodes))
    found = discover("a: {group: [/dev/snd/controlC*, /dev/snd/pcmC*D0c]}")
    assert names(found) == {"snd/controlC1": ["controlC1", "pcmC1D0c"]}
    assert found.reasons.name(["controlC0"])


def test_speaker_does_not_get_another_cards_microphone(recorded, discover):
    assert not discover("a: {group: [/dev/snd/by-id/*, /dev/snd/pcmC*D0c]}").devices


def test_group_keeps_to_one_dvb_adapter(tree, discover):
    tree.add("/dev/dvb/adapter0/frontend0", "/dev/dvb/adapter1/frontend0", "/dev/dvb/adapter1/ca0")
    found = discover("a: {group: [/dev/dvb/adapter*/frontend0, /dev/dvb/adapter*/ca0]}")
    assert list(found.devices) == ["dvb/adapter1/frontend0"]


def test_group_keeps_to_one_pci_or_platform_device(recorded, discover):
    """Only the GPU has a frame buffer, and only the camera has a CEC node. Each comes last among the leaders."""
    recorded.add("/dev/dri/by-path/a-card", "/dev/video")
    found = discover("a: {group: [/dev/dri/by-path/*-card, /dev/fb*]}", "b: {group: [/dev/video*, /dev/cec*]}")
    assert sorted(names(found).values()) == [["pci-0000:00:06.0-card", "fb0"], ["video0", "cec0"]]


def test_group_may_join_different_hardware(recorded, discover):
    found = discover("a: {group: [/dev/video*, /dev/snd/pcmC*D0c, /dev/ttyUSB0, /dev/ttyUSB1]}")
    assert names(found) == {"video0": ["video0", "pcmC0D0c", "ttyUSB0", "ttyUSB1"]}


def test_nodes_that_only_a_usb_or_pci_rule_searches_for_keep_their_paths_as_ids(tree, discover):
    tree.insert("0000:03:00.0", "1ac1:089a", "apex_0", class_="088000")
    tree.plug("1-3", "2040:0265")
    tree.bind_to_device("1-3", "dvb/adapter0/dvr0")
    assert set(discover("a: {path: [/dev/apex_*, /dev/dvb/*/*]}").devices) == {"apex_0", "dvb/adapter0/dvr0"}
