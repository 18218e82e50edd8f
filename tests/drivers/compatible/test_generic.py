import hashlib
import json
import logging
import time

import pytest

from devlet import Device, Skipped
from devlet.agent.dryrun import DryHost
from devlet.config.source import Source
from devlet.drivers.compatible import globs
from devlet.drivers.compatible.units import Matcher
from devlet.sim import Machine, Request
from tests.drivers.compatible.samples import (
    GITOPS,
    LINK,
    SERIAL_DEVICES,
    USB,
    counts,
    from_flags,
    furnish,
    nodes_of,
    plug_usb,
)


@pytest.fixture
def from_file(tmp_path):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return Source(config=tmp_path / "config.yaml").load()

    return load


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host", "/var/lib/kubelet")


@pytest.fixture
def driver_for(machine):
    def make(*groups):
        [entry] = from_flags(json.dumps({"name": "thing", "groups": groups}))
        driver = entry.driver()
        driver.settings, driver.host = entry.settings, DryHost("node", machine.root, "/")
        return driver

    return make


@pytest.fixture
def match(machine, driver_for):
    """The devices and the reasons for skipping, for groups of paths on a machine with `files` in /dev."""

    def match(files, *groups):
        for file in files.split():
            machine.write(f"/dev/{file}")
        found = list(driver_for(*groups).discover())
        return [each for each in found if isinstance(each, Device)], [s.reason for s in found if isinstance(s, Skipped)]

    return match


def paths(*rules, **group):
    return {"paths": [{"path": rule} if isinstance(rule, str) else rule for rule in rules], **group}


def logged(caplog, words):
    return [
        record.message for record in caplog.records if record.levelno == logging.WARNING and words in record.message
    ]


async def test_large_counts_and_folders(node, from_file, caplog):
    furnish(node.machine)
    await node.start_agent(*from_file(GITOPS))

    assert counts(node) == {"tunnel": 1000, "transcode": 4, "any-usb": 1}
    pod = await node.run_pod(limits={"devic.es/transcode": 1})
    assert nodes_of(pod) == {path: path for path in ("/dev/dri/card0", "/dev/dri/renderD128")}
    assert {given.permissions for given in pod.main.device_nodes.values()} == {"mrw"}
    assert len(logged(caplog, "any-usb gives a pod a whole USB bus")) == len(logged(caplog, "squat.ai")) == 1
    assert node.slices() == []


async def test_resource_with_no_match_is_served_as_zero_until_its_folder_comes(node, from_file):
    await node.start_agent(*from_file(GITOPS))
    assert counts(node) == {"tunnel": 0, "transcode": 0, "any-usb": 0}

    node.machine.write("/dev/net/tun")

    await node.until(lambda: counts(node)["tunnel"] == 1000)


async def test_links_renames_and_overlap(node, caplog):
    furnish(node.machine)
    await node.start_agent(*from_flags(*SERIAL_DEVICES, domain="squat.ai"))

    assert counts(node) == {"mesh-radio": 1, "meter": 1, "any-serial": 3}
    assert nodes_of(await node.run_pod(limits={"squat.ai/mesh-radio": 1})) == {LINK: "/dev/ttyUSB0"}
    assert nodes_of(await node.run_pod(limits={"squat.ai/meter": 1})) == {"/dev/ttyUSB0": "/dev/ttyUSB1"}
    assert len(nodes_of(await node.run_pod(limits={"squat.ai/any-serial": 3}))) == 3
    overlaps = [warning.partition(",")[0] for warning in logged(caplog, "several pods can hold it")]
    assert overlaps == ["/dev/ttyUSB0 is offered 2 times", "/dev/ttyUSB1 is offered 3 times"]


async def test_usb_ids_match_as_written_and_a_groups_matches_are_one_device(node, from_file, caplog):
    furnish(node.machine)
    await node.start_agent(*from_file(USB))

    assert counts(node) == {"vision-stick": 1, "bench-uart": 1, "aircraft-sdr": 1, "label-printers": 1}
    assert node.healthy("devic.es/bench-uart") == [hashlib.sha1(b"0/dev/bus/usb/003/014").hexdigest()]
    assert list(nodes_of(await node.run_pod(limits={"devic.es/aircraft-sdr": 1}))) == ["/dev/bus/usb/003/003"]
    printers = await node.run_pod(limits={"devic.es/label-printers": 1})
    assert sorted(nodes_of(printers)) == ["/dev/bus/usb/003/005", "/dev/bus/usb/003/006"]
    assert {given.permissions for given in printers.main.device_nodes.values()} == {"rw"}
    assert len(logged(caplog, "ports 3-4, 3-5 are one device")) == 1


@pytest.mark.parametrize("as_flag", [True, False])
async def test_identical_sticks_are_told_apart_by_unquoted_serials(node, from_file, as_flag):
    for port, number, serial in [("1-1", 2, "00000417"), ("1-2", 3, "00000418"), ("1-3", 4, None)]:
        plug_usb(node.machine, port, "0403:2838", number, serial)
    device = "{name: sdr, groups: [{usb: [{vendor: 0403, product: 2838, serial: 00000418}]}]}"
    await node.start_agent(*(from_flags(device) if as_flag else from_file(f"devices: [{device}]")))

    assert list(nodes_of(await node.run_pod(limits={"devic.es/sdr": 1}))) == ["/dev/bus/usb/001/003"]


async def test_two_agents_with_one_domain_both_serve(node):
    furnish(node.machine)
    for device in SERIAL_DEVICES[:2]:
        await node.start_agent(*from_flags(device))

    assert counts(node) == {"mesh-radio": 1, "meter": 1}


async def test_claims_are_served_when_asked_for(node):
    furnish(node.machine)
    await node.start_agent(*from_flags(*SERIAL_DEVICES[1:2]), api="both")

    pod = await node.run_pod(claims=[node.claim(Request("meter.devic.es"))])

    assert nodes_of(pod) == {"/dev/ttyUSB0": "/dev/ttyUSB1"}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("by_claim", [False, True])
@pytest.mark.parametrize("kind", ["optional", "usb", "pairs"])
async def test_holder_restarts_after_a_plug_changes_its_group(node, kind, by_claim, count):
    for name in ("ttyS0", "video1", "media1"):
        node.machine.write(f"/dev/{name}")
    plug_usb(node.machine, "1-1", "0403:6001", 2)
    group = {
        "optional": paths({"path": "/dev/ttyS0", "optional": True}, {"path": "/dev/video0", "optional": True}),
        "usb": {"usb": [{"vendor": "0403", "product": "6001"}]},
        "pairs": paths("/dev/video*", "/dev/media*"),
    }[kind]
    entries = from_flags(json.dumps({"name": "thing", "groups": [{**group, "count": count}]}))
    await node.start_agent(*entries, api="both")
    limits = {"devic.es/thing": 1}
    pod = await node.run_pod(**{"claims": [node.claim(Request("thing.devic.es"))]} if by_claim else {"limits": limits})
    had, ids = nodes_of(pod), set(node.device_plugins.devices["devic.es/thing"])

    node.machine.write("/dev/video0")
    plug_usb(node.machine, "1-2", "0403:6001", 3)
    await node.until(lambda: set(node.device_plugins.devices["devic.es/thing"]) - ids)
    assert ids.isdisjoint(node.healthy("devic.es/thing"))
    await node.restart_container(pod)
    assert nodes_of(pod) == had

    await node.stop_agent()
    await node.start_agent(*entries, api="both")
    await node.restart_container(pod)
    assert nodes_of(pod) == had

    await node.delete_pod(pod)
    await node.until(lambda: len(node.healthy("devic.es/thing")) == count)
    assert set(nodes_of(await node.run_pod(limits=limits))) & {"/dev/video0", "/dev/bus/usb/001/003"}


def test_held_files_are_not_kept_once_one_has_gone_or_is_another_device(machine, driver_for):
    plug_usb(machine, "1-1", "0403:6001", 2)
    machine.write("/dev/a")
    driver = driver_for({"usb": [{"vendor": "1111", "product": "2222"}]}, paths("/dev/a", "/dev/b"))
    matcher, resource = Matcher(driver.host), driver.settings.resource
    assert matcher.still_matches(resource, {"/dev/a"})
    assert not matcher.still_matches(resource, {"/dev/a", "/dev/b"})
    assert not matcher.still_matches(resource, {"/dev/bus/usb/001/002"})


def test_ids_are_those_of_the_original(match):
    audio = paths("/dev/snd/controlC0", "/dev/snd/pcmC0D0c")
    devices, _ = match("fuse snd/controlC0 snd/pcmC0D0c", paths(" /dev/fuse ", count=2), audio)
    assert [device.slot_ids for device in devices] == [
        ["a68db766f638034740111848aafee2d2dcd6b642", "e599ef874758d327fa12ad6d44bcd43b1af19dfb"],
        ["8e312365c4c43caed695c0e3bad2b52cb3dd6fa4"],
    ]


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (paths("/dev/a*"), "a1 a10 a2"),
        (paths("/dev/a*", "/dev/b*"), "a1+b1 a10+b2"),
        (paths("/dev/a*", "/dev/c"), "a1+c"),
        (paths("/dev/a*", {"path": "/dev/c", "limit": 10}), "a1+c a10+c a2+c"),
        (paths("/dev/a*", {"path": "/dev/b*", "limit": 2}), "a1+b1 a10+b2 a2+b1"),
        (paths("/dev/a*", {"path": "/dev/c", "optional": True}), "a1+c"),
        (paths("/dev/b*", {"path": "/dev/x", "optional": True}), "b1 b2"),
        (paths("/dev/b*", "/dev/x"), ""),
        (paths({"path": "/dev/x", "optional": True}), ""),
        (paths("/dev/b[^1]"), "b2"),
        (paths("/dev/b[!1]"), "b1"),
        (paths("/d*/\\a?"), "a1 a2"),
        (paths("/dev/*hidden"), ".hidden"),
        (paths("/dev/{a,b}1"), ""),
    ],
)
def test_paths_are_zipped(match, group, expected):
    devices, reasons = match("a1 a2 a10 b1 b2 c .hidden", group)
    assert [device.id.replace("/dev/", "") for device in devices] == expected.split()
    assert devices or reasons


def test_equal_ids_count_once(match):
    [device], _ = match("fuse", paths("/dev/fuse", count=3), paths("/dev/fus?", count=0))
    assert device.shares == 3


def test_mounts_renames_and_types_in_any_case(match):
    rules = [
        {"path": "/dev/a", "mountPath": "/in/", "permissions": "r"},
        {"path": "/dev/b", "type": "Mount", "readOnly": True},
        {"path": "/dev/c", "type": "mount"},
    ]
    [device], _ = match("a b c", paths(*rules))
    assert [(node.container_path, node.permissions) for node in device.edits.device_nodes] == [("/in/a", "r")]
    assert [(mount.container_path, mount.read_only) for mount in device.edits.mounts] == [
        ("/dev/b", True),
        ("/dev/c", False),
    ]
    assert device.slot_ids == [hashlib.sha1(b"0/dev/a/dev/b/dev/c").hexdigest()]


@pytest.mark.parametrize(
    ("group", "reason"),
    [
        (paths("/dev/ttyUSB1"), "nothing matches /dev/ttyUSB1 (the nearest is /dev/ttyUSB0)"),
        (paths("/dev/ttyUSB0", {"path": "/dev/ttyUSB0", "type": "Mont"}), "type 'Mont'"),
        (paths("/dev/gone"), "/dev/gone is a link that leads nowhere"),
        (paths("/dev/loop"), "/dev/loop is a link that leads nowhere"),
        ({"usb": [{"vendor": "0403", "product": "6001"}]}, "0403:6015 is on port 3-1; the config asks for 0403:6001"),
        ({"usb": [{"vendor": "0403", "product": "6015", "serial": "a"}]}, "0403:6015 with serial 'A' is on port 3-1"),
        ({"usb": [{"vendor": "1111", "product": "2222"}]}, "no USB device is 1111:2222"),
        ({}, "neither paths nor usb"),
    ],
)
def test_rule_that_matches_nothing_says_why(machine, match, group, reason):
    plug_usb(machine, "3-1", "0403:6015", 2, "A")
    machine.link("/dev/gone", "nowhere")
    machine.link("/dev/loop", "loop")
    devices, [given] = match("ttyUSB0", group)
    assert devices == []
    assert reason in given


def test_warning_is_not_repeated_at_each_scan(machine, driver_for, caplog):
    furnish(machine)
    driver = driver_for(paths("/dev/snd"), paths("/dev/snd/controlC0"))
    for _ in range(3):
        list(driver.discover())
    assert len(logged(caplog, "/dev/snd/controlC0 is offered 2 times")) == 1


def test_glob_with_many_stars_is_quick(match):
    began = time.thread_time()
    assert match("a" * 200, paths("/dev/" + "*a" * 40 + "*b"))[0] == []
    assert time.thread_time() - began < 2


def test_glob_that_goes_round_in_links_is_given_up_alone(machine, match, monkeypatch):
    monkeypatch.setattr(globs, "NAMES_LIMIT", 500)
    for name in "abc":
        machine.link(f"/dev/{name}", ".")
    devices, [reason] = match("fuse", paths("/dev" + "/*" * 30), paths("/dev/fuse"))
    assert [device.id for device in devices] == ["/dev/fuse"]
    assert "use a narrower pattern" in reason


def test_group_with_too_many_ids_is_skipped(match):
    devices, [reason] = match("a0 a1 a2 a3 a4 a5", paths("/dev/a*", count=10_000))
    assert devices == []
    assert "over 50000 IDs" in reason
