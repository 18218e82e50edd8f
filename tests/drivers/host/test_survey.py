import json

from devlet.drivers.host.survey import survey


def test_suggested_config_offers_each_thing_once(tree, host, discover, caplog):
    tree.plug("1-1", "1a40:0101", hub=True)
    tree.plug("1-1.1", "10c4:ea60", "ttyUSB0", serial="0001", product="CP2102 \x1b[2J")
    tree.plug("1-1.2", "10c4:ea60", "ttyUSB1", serial="0001", product="CP2102 \x1b[2J")
    tree.plug("1-1.3", "10c4:ea60", "ttyUSB2", serial="0002", product="語")
    tree.insert("0000:00:02.0", "8086:46d1", "dri/card0", "dri/renderD128", driver="i915")
    tree.insert("0000:00:1f.6", "8086:15fa", class_="020000", driver="e1000e")
    tree.add("/dev/fuse", "/dev/net/tun", "/dev/ttyS0", "/dev/ttyS1", "/sys/class/tty/ttyS1/type")
    tree.path("/sys/class/tty/ttyS1/type").write_text("0\n")
    before = set(tree.root.rglob("*"))

    found = survey(host)

    assert [each.resource for each in found] == [
        "cp2102-2j",
        "cp2102-2j-2",
        "usb-10c4-ea60",
        "gpu",
        "fuse",
        "tun",
        "serial",
    ]
    assert all(each.description.isprintable() for each in found)
    offered = discover(*(f"{each.resource}: {json.dumps(each.config)}" for each in found))
    nodes = {device.resource: tuple(offered.nodes[id].values()) for id, device in offered.devices.items()}
    assert nodes == {each.resource: each.nodes for each in found}
    assert (offered.reasons, caplog.records, set(tree.root.rglob("*"))) == ([], [], before)


def test_machine_without_sys_or_dev_has_nothing(host):
    assert survey(host) == []
