import itertools

import pytest

WAYS_TO_ONE_STICK = [
    "path: /dev/tty*USB0",
    "path: /dev/serial/by-id/*_A1-*",
    "path: /dev/bus/usb",
    "usb: {vendor: 0403, serial: A1}",
    "path: /dev/ttyUSB0, shares: 5",
]


pytestmark = pytest.mark.usefixtures("recorded")


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(WAYS_TO_ONE_STICK, 2)))
def test_first_resource_alone_offers_it_with_one_warning(discover, first, second):
    found = discover(f"z: {{{first}}}", f"a: {{{second}}}")

    assert [device.resource for device in found.devices.values()] == ["z"]
    assert "resource z has the same hardware" in found.reasons[0]
    assert len(found.warnings) == 1


def test_folder_overlaps_the_nodes_in_it(recorded, discover):
    recorded.add("/dev/sndx")
    assert list(discover("a: {path: /dev/snd/timer}", "b: {path: /dev/snd*}").devices) == ["snd/timer", "sndx"]


def test_shared_device_can_be_in_two_resources(discover):
    found = discover("a: {path: /dev/ttyUSB0, shares: 2}", "b: {usb: {vendor: 0403, serial: A1}, shares: 3}")
    assert (len(found.devices), found.warnings) == (2, ())


def test_two_rules_of_one_resource_offer_each_stick_once_without_a_warning(discover):
    found = discover("a: [{path: /dev/serial/by-id/*, shares: 2}, {path: /dev/ttyUSB*, shares: 2}]")
    assert (len(found.devices), found.reasons, found.warnings) == (2, [], ())
