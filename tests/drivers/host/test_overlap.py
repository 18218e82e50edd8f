import itertools

import pytest

WAYS_TO_ONE_STICK = [
    "path: /dev/ttyUSB*",
    "path: /dev/serial/by-id/stick",
    "path: /dev/bus/usb",
    "usb: {vendor: 10c4}",
    "path: /dev/ttyUSB0, shares: 5",
]


@pytest.fixture(autouse=True)
def stick(tree):
    tree.plug("3-1", "10c4:ea60", "ttyUSB0", serial="A")
    tree.link("/dev/serial/by-id/stick", "../../ttyUSB0")


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(WAYS_TO_ONE_STICK, 2)))
def test_first_resource_alone_offers_it_and_the_warning_is_logged_once(discover, caplog, first, second):
    found = discover(f"z: {{{first}}}", f"a: {{{second}}}")
    list(found.driver.discover())

    assert [device.resource for device in found.devices.values()] == ["z"]
    assert "resource z has the same hardware" in found.reasons[0]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_folder_overlaps_the_nodes_in_it(tree, discover):
    tree.add("/dev/snd/pcm0", "/dev/sndx")
    assert list(discover("a: {path: /dev/snd/pcm0}", "b: {path: /dev/snd*}").devices) == ["snd/pcm0", "sndx"]


def test_shared_device_can_be_in_two_resources(discover, caplog):
    found = discover("a: {path: /dev/ttyUSB0, shares: 2}", "b: {usb: {vendor: 10c4}, shares: 3}")
    assert (len(found.devices), caplog.records) == (2, [])


def test_two_rules_of_one_resource_offer_it_once_without_a_warning(discover, caplog):
    found = discover("a: [{path: /dev/serial/by-id/*, shares: 2}, {path: /dev/ttyUSB*, shares: 2}]")
    assert (len(found.devices), found.reasons, caplog.records) == (1, [], [])
