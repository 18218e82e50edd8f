import pytest

from devlet.drivers.host.settings import Pci, Usb
from devlet.model.errors import ConfigError


@pytest.mark.parametrize(
    ("written", "read"),
    [
        *[(text, "0403") for text in ("0403", "'0403'", "0x0403", "0x403", "0X0403")],
        *[(text, "0bda") for text in ("0BDA", "bda")],
        ("2838", "2838"),
        ("1e10", "1e10"),
        ("0b10", "0b10"),
        ("0000", "0000"),
    ],
)
def test_ids_are_read_as_written(entry, written, read):
    resources = entry(f"a: {{usb: {{vendor: {written}}}}}", f"b: {{pci: {{vendor: {written}}}}}").settings.resources
    assert (resources["a"].usb, resources["b"].pci) == (Usb(read), Pci(read))


def test_serials_and_variables_stay_text(entry):
    rule = entry("a: {usb: {serial: 00000417}, env: {BAUD: 115200, FLOW: no}}").settings.resources["a"]
    assert (rule.usb.serial, rule.env) == ("00000417", {"BAUD": "115200", "FLOW": "no"})


@pytest.mark.parametrize(
    ("resource", "named"),
    [
        ("a: {usb: {vendor: 259}}", ["usb.vendor", "259"]),
        ("a: {usb: [{vendor: 10c4}, {vendor: '10c4:ea60'}]}", ["usb[1].vendor", "'10c4:ea60'"]),
        ("a: {usb: {product: ea60}}", ["a.usb", "vendor", "serial", "port"]),
        ("a: {usb: {vendor: 10c4, serial: ''}}", ["usb.serial"]),
        ("a: {usb: {port: usb3}}", ["usb.port", "'usb3'"]),
        ("a: {usb: []}", ["resources.a.usb", " 0"]),
        ("a: {pci: {class: 300}}", ["pci.class", "'300'"]),
        ("a: {pci: {}}", ["a.pci", "vendor", "class", "driver"]),
        ("a: {pth: /dev/a}", ["'pth'", "'path'"]),
        ("a: {shares: 2}", ["'path'", "'group'", "'usb'", "'pci'"]),
        ("a: {path: /dev/a, usb: {vendor: 10c4}}", ["a.usb", "'path'"]),
        ("a: {path: dev/a}", ["a.path", "'dev/a'"]),
        ("a: {path: /}", ["a.path", "'/'"]),
        ("a: {path: /dev/**/a}", ["a.path", "'**'"]),
        ("a: {group: [/dev/../a]}", ["a.group", "'/dev/../a'"]),
        ("a: {group: [{path: /dev/a, shared: true}]}", ["a.group", "shared"]),
        ("a: {path: /dev/a, ttyPath: /dev/b}", ["a.ttyPath", "'usb'"]),
        ("a: {usb: {vendor: 10c4}, containerPath: /dev/b}", ["a.containerPath", "'ttyPath'"]),
        ("a: {usb: {vendor: 10c4}, mounts: [{path: /opt/*}]}", ["a.mounts", "glob"]),
        ("a: {path: /dev/a, permissions: rwx}", ["a.permissions", "'rwx'", "'rwm'"]),
        ("a: {path: /dev/a, env: {A=B: c}}", ["env", "A=B", "'='"]),
        ("a: {path: /dev/a, shares: 0}", ["resources.a.shares", "'0'"]),
        ("a: {udev: {}}", ["a.udev"]),
        ("a: {udev: {ID_BUS: ''}}", ["a.udev", "ID_BUS"]),
        ("a: {udev: [{'ID_BUS==usb': x}]}", ["a.udev", "ID_BUS==usb"]),
        ("a: {udev: {ID_BUS: usb}, path: /dev/a}", ["a.udev", "'path'"]),
        ("a: {path: /dev/a, attributes: {my-room: x}}", ["attributes.my-room", "letters"]),
        ("a: {path: /dev/a, attributes: {vendor: x}}", ["attributes.vendor"]),
        ("a: {path: /dev/a, attributes: {id: x}}", ["attributes.id"]),
        ("a: {path: /dev/a, attributes: {room: " + "x" * 65 + "}}", ["attributes.room", "64"]),
        ("a: {path: /dev/a, attributes: {" + ", ".join(f"a{n}: 1" for n in range(21)) + "}}", ["a.attributes", "20"]),
        ("a/b: {path: /dev/a}", ["a/b", "63"]),
    ],
)
def test_mistake_is_refused_at_its_line(entry, resource, named):
    with pytest.raises(ConfigError) as caught:
        entry("fine: {path: /dev/fuse}", resource)
    assert "devlet.yaml:6: " in str(caught.value)
    assert [value for value in named if value not in str(caught.value)] == []
