"""The recorded machine has a USB keyboard, 0627:0001."""

import pytest


def test_vendor_alone_does_not_offer_a_keyboard(recorded, discover):
    found = discover('any: {usb: {vendor: "0627"}}')
    assert not found.devices
    assert ["0627:0001" in reason for reason in found.reasons] == [True]


@pytest.mark.parametrize("match", ['{vendor: "0627", product: "0001"}', "{port: 1-2.2}"])
def test_keyboard_that_the_config_names_comes_with_its_hidraw_node(recorded, discover, match):
    [nodes] = discover(f"scanner: {{usb: {match}}}").nodes.values()
    assert "/dev/hidraw0" in nodes
    assert not any(node.startswith("/dev/input") for node in nodes)
