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
    ("resource", "message"),
    [
        ("a: {usb: {vendor: 259}}", "usb.vendor: 259 may be hex or decimal"),
        ("a: {usb: [{vendor: 10c4}, {vendor: '10c4:ea60'}]}", "usb[1].vendor: '10c4:ea60' is not an ID"),
        ("a: {usb: {product: ea60}}", "could match any USB device"),
        ("a: {usb: {vendor: 10c4, serial: ''}}", "it is empty"),
        ("a: {usb: {port: usb3}}", "is not a port"),
        ("a: {usb: []}", "resources.a.usb is a list of 0"),
        ("a: {pci: {class: 300}}", "pci.class: '300' is not a class"),
        ("a: {pci: {}}", "could match any PCI device"),
        ("a: {pth: /dev/a}", "did you mean 'path'?"),
        ("a: {shares: 2}", "nothing is matched"),
        ("a: {path: /dev/a, usb: {vendor: 10c4}}", "a list of two rules"),
        ("a: {path: dev/a}", "write a path below '/'"),
        ("a: {path: /}", "write a path below '/'"),
        ("a: {path: /dev/**/a}", "'**' is not supported"),
        ("a: {group: [/dev/../a]}", "without '..'"),
        ("a: {group: [{path: /dev/a, shared: true}]}", "every member is shared"),
        ("a: {path: /dev/a, ttyPath: /dev/b}", "it goes with 'usb'"),
        ("a: {usb: {vendor: 10c4}, containerPath: /dev/b}", "use 'ttyPath' for USB"),
        ("a: {usb: {vendor: 10c4}, mounts: [{path: /opt/*}]}", "a glob cannot be paired"),
        ("a: {path: /dev/a, permissions: rwx}", "use letters from 'rwm'"),
        ("a: {path: /dev/a, env: {A=B: c}}", "a name without '='"),
        ("a: {path: /dev/a, shares: 0}", "resources.a.shares is '0'"),
        ("a/b: {path: /dev/a}", "cannot be a resource's name"),
    ],
)
def test_mistake_is_refused_at_its_line(entry, resource, message):
    with pytest.raises(ConfigError) as caught:
        entry("fine: {path: /dev/fuse}", resource)
    assert "devlet.yaml:6: " in str(caught.value)
    assert message in str(caught.value)
