"""The driver on a simulated node, through each API."""

import pytest

from devlet.sim import PodFailure, Request

NAME = "home.example.com"
ZIGBEE = "zigbee: {usb: {vendor: 10c4, product: ea60}, ttyPath: /dev/zigbee}"
STICK = "10c4:ea60"


@pytest.fixture(params=["device-plugin", "dra"])
def api(request):
    return request.param


@pytest.fixture
def serve(node, entry, api):
    """Starts the agent, in place of any other."""

    async def start(*resources):
        await node.stop_agent()
        await node.start_agent(entry(*resources), api=api)

    return start


@pytest.fixture
def run(node, api):
    def run_pod(resource):
        if api == "dra":
            return node.run_pod(claims=[node.claim(Request(NAME, resource))])
        return node.run_pod(limits={f"{NAME}/{resource}": 1})

    return run_pod


@pytest.fixture
def offers(node, api):
    """Waits until the resource's usable devices, held ones included, have exactly these IDs."""

    def usable(resource):
        if api == "device-plugin":
            return {slot.partition("::")[0] for slot in node.healthy(f"{NAME}/{resource}")}
        listed = [device["attributes"] for device in node.published(NAME).values()]
        return {each["id"]["string"] for each in listed if each["resource"]["string"] == resource}

    async def wait(resource, *ids):
        try:
            await node.until(lambda: usable(resource) == set(ids))
        except TimeoutError:
            assert usable(resource) == set(ids)

    return wait


def opened(pod):
    return {inside: node.host_path for inside, node in pod.main.device_nodes.items()}


async def test_container_gets_the_tty_at_a_fixed_path(tree, serve, run):
    tree.plug("3-1", STICK, "ttyUSB3", number=14)
    await serve(ZIGBEE)
    raw = "/dev/bus/usb/003/014"
    assert opened(await run("zigbee")) == {raw: raw, "/dev/zigbee": "/dev/ttyUSB3"}


async def test_identical_sticks_are_selectable_by_serial_or_port(node, tree, entry):
    for number, serial in enumerate(["A", "B", None]):
        tree.plug(f"3-{number + 1}", STICK, f"ttyUSB{number}", serial=serial)
    await node.start_agent(entry(ZIGBEE))
    assert len(node.healthy(f"{NAME}/zigbee")) == 3

    pods = [
        await node.run_pod(claims=[node.claim(Request(NAME, attributes={"port": "3-3"}))]),
        await node.run_pod(claims=[node.claim(Request(NAME, attributes={"serial": "B"}))]),
    ]
    await node.until(lambda: len(node.healthy(f"{NAME}/zigbee")) == 1)
    pods.append(await node.run_pod(limits={f"{NAME}/zigbee": 1}))

    assert [opened(pod)["/dev/zigbee"] for pod in pods] == ["/dev/ttyUSB2", "/dev/ttyUSB1", "/dev/ttyUSB0"]
    assert [len(opened(pod)) for pod in pods] == [2, 2, 2]


async def test_group_is_offered_once_its_missing_member_appears(node, tree, entry, discover):
    tree.add("/dev/dri/card0")
    video = "video: {group: [/dev/dri/card0, /dev/dri/renderD128]}"
    await node.start_agent(entry(video))
    assert node.device_plugins.devices[f"{NAME}/video"] == {}
    assert discover(video).reasons == ["/dev/dri/renderD128 does not exist"]

    tree.add("/dev/dri/renderD128")

    await node.until(lambda: node.healthy(f"{NAME}/video") and node.published(NAME))


async def test_devices_come_and_go_with_their_folders(tree, serve, offers):
    await serve("tuner: {path: /dev/dvb/adapter*/frontend0}", ZIGBEE)
    for _ in range(2):
        tree.add("/dev/dvb/adapter0/frontend0")
        tree.plug("3-1", STICK, "ttyUSB0")
        await offers("tuner", "dvb/adapter0/frontend0")
        await offers("zigbee", "usb-3-1")
        tree.remove("/dev/dvb/adapter0/frontend0")
        tree.path("/dev/dvb/adapter0").rmdir()
        tree.path("/dev/dvb").rmdir()
        tree.unplug("3-1")
        await offers("tuner")
        await offers("zigbee")


async def test_long_link_is_served_under_a_short_name(tree, serve, run, caplog):
    link = "/dev/serial/by-id/usb-" + "Example_Labs_" * 8 + "if00-port0"
    tree.add("/dev/ttyUSB0")
    tree.link(link, "../../ttyUSB0")
    await serve(f"zigbee: {{path: {link}}}")
    assert opened(await run("zigbee")) == {link: "/dev/ttyUSB0"}
    assert not [r for r in caplog.records if r.levelname == "WARNING" and r.name != "devlet.plugins.dra.registration"]


@pytest.mark.parametrize(
    ("rule", "suffix"),
    [
        ("usb: {vendor: 10c4}, ttyPath: /dev/zigbee", ""),
        ("usb: {vendor: 10c4}", ""),
        ("usb: {vendor: 10c4}, shares: 2", "@a"),
        ("path: /dev/ttyUSB0", "/1.0/tty"),
        ("path: /dev/ttyUSB*, containerPath: /dev/ports/", "/1.0/tty"),
    ],
)
async def test_restarted_container_opens_the_same_stick_after_a_replug(node, tree, serve, run, offers, rule, suffix):
    old = tree.plug("3-1", STICK, "ttyUSB0", serial="A")
    await serve(f"a: {{{rule}}}")
    pod = await run("a")
    before = set(opened(pod).values())
    tree.unplug("3-1")
    await offers("a")

    new = tree.plug("1-2", STICK, "ttyUSB1", serial="A")
    await offers("a", f"usb-10c4-A{suffix}")
    await node.restart_container(pod)

    assert set(opened(pod).values()) == {{old: new, "/dev/ttyUSB0": "/dev/ttyUSB1"}[path] for path in before}


@pytest.mark.parametrize("shares", [1, 2])
@pytest.mark.parametrize("rule", ["usb: {vendor: 10c4}, ttyPath", "path: /dev/ttyUSB*, containerPath"])
async def test_chosen_path_that_equals_the_hosts_outlasts_a_replug(node, tree, serve, run, rule, shares):
    tree.plug("3-1", STICK, "ttyUSB0", serial="A")
    resource = f"a: {{{rule}: /dev/ttyUSB0, shares: {shares}}}"
    await serve(resource)
    pod = await run("a")

    tree.unplug("3-1")
    tree.plug("1-2", STICK, "ttyUSB2", serial="A")
    await serve(resource)
    await node.restart_container(pod)

    assert {inside: host for inside, host in opened(pod).items() if "tty" in inside} == {"/dev/ttyUSB0": "/dev/ttyUSB2"}


async def test_holder_does_not_get_the_stick_that_took_its_port_and_name(node, tree, serve, run, offers, monkeypatch):
    tree.plug("3-1", STICK, "ttyUSB0")
    await serve("a: {path: /dev/ttyUSB*}")
    pod = await run("a")
    tree.unplug("3-1")
    tree.plug("3-1", "0403:6001", "ttyUSB0")

    await offers("a", "usb-3-1/1.0/tty+")
    # The agent waits for all but 5 s of the limit.
    monkeypatch.setattr("devlet.sim.kubelet.device_manager.PRE_START_SECONDS", 6)
    with pytest.raises(PodFailure, match=r"device usb-3-1/1\.0/tty is unusable"):
        await node.restart_container(pod)


async def test_replugged_stick_is_unusable_until_its_tty_is_back(node, tree, serve, run, offers):
    tree.plug("3-1", STICK, "ttyUSB0")
    await serve(ZIGBEE)
    pod = await run("zigbee")
    tree.unplug("3-1")
    tree.plug("3-1", STICK)
    await serve(ZIGBEE)
    await offers("zigbee")

    tree.bind("3-1", "ttyUSB1")
    await offers("zigbee", "usb-3-1")
    await node.restart_container(pod)
    assert opened(pod)["/dev/zigbee"] == "/dev/ttyUSB1"


async def test_twin_never_takes_the_place_of_a_held_stick(node, tree, serve, run, offers):
    tree.plug("3-3", STICK, "ttyUSB0", serial="0001")
    await serve(ZIGBEE)
    pod = await run("zigbee")
    tree.unplug("3-3")
    await offers("zigbee")
    tree.plug("3-2", STICK, "ttyUSB0", serial="0001")
    await offers("zigbee", "usb-10c4-0001")
    tree.plug("3-3", STICK, "ttyUSB1", serial="0001")
    await offers("zigbee", "usb-10c4-0001", "usb-3-3")

    tree.unplug("3-2")
    await serve(ZIGBEE)
    await offers("zigbee", "usb-3-3")

    tree.plug("3-2", STICK, "ttyUSB2", serial="0001")
    await offers("zigbee", "usb-10c4-0001", "usb-3-3")
    await node.restart_container(pod)
    assert opened(pod)["/dev/zigbee"] == "/dev/ttyUSB2"


@pytest.mark.parametrize("rules", ["{usb: [BOOT, READY]}", "{usb: [READY, BOOT]}", "[{usb: BOOT}, {usb: READY}]"])
async def test_device_that_changes_identity_stays_one_held_device(node, tree, serve, run, offers, api, rules):
    rules = rules.replace("BOOT", "{vendor: 1a6e, product: 089a}").replace("READY", "{vendor: 18d1, product: 9302}")
    tree.plug("2-1", "1a6e:089a", "hidraw0", serial="bootloader")
    await serve(f"coral: {rules}")
    pod = await run("coral")
    tree.unplug("2-1")
    await offers("coral")

    raw = tree.plug("2-1", "18d1:9302", "video0")
    await offers("coral", "usb-2-1")
    await node.restart_container(pod)

    # The kubelet's first answer has room for two nodes, and none for a video device.
    [other] = set(opened(pod).values()) - {raw}
    assert len(opened(pod)) == 2
    assert other == "/dev/video0" if api == "dra" else node.path(other).is_char_device()


async def test_unreadable_board_returns_with_its_id_and_holder(node, tree, serve, run, offers):
    boards = {f"/dev/accel/accel{n}": f"0000:0{n}:00.0" for n in range(4)}
    for path, address in boards.items():
        tree.insert(address, "10ee:5000", path.removeprefix("/dev/"))
    ids = {f"pci-{address}" for address in boards.values()}
    await serve("fpga: {pci: {vendor: 10ee}}")
    pod = await run("fpga")
    [path] = opened(pod)
    vendor = tree.sysfs(boards[path]) / "vendor"

    vendor.unlink()
    tree.add("/dev/an-event")
    await offers("fpga", *ids - {f"pci-{boards[path]}"})
    others = [await run("fpga") for _ in range(3)]
    vendor.write_text("0x10ee\n")
    tree.remove("/dev/an-event")
    await offers("fpga", *ids)

    await node.restart_container(pod)
    assert list(opened(pod)) == [path]
    assert {path for other in others for path in opened(other)} == boards.keys() - {path}


@pytest.mark.parametrize(("rule", "suffix"), [(ZIGBEE, ""), ("zigbee: {path: /dev/ttyUSB*}", "/1.0/tty")])
async def test_held_devices_whose_nodes_are_hidden_outlast_a_restart(node, tree, serve, run, offers, rule, suffix):
    ports = {f"/dev/ttyUSB{n}": f"3-{n}" for n in range(1, 9)}
    for path, port in ports.items():
        tree.plug(port, STICK, path.removeprefix("/dev/"))
    await serve(rule)
    pods = [await run("zigbee") for _ in range(6)]
    ttys = [next(path for path in opened(pod).values() if path in ports) for pod in pods]
    for tty in ttys:
        tree.unbind(ports[tty])

    await serve(rule)
    await offers("zigbee", *(f"usb-{port}{suffix}" for port in ports.values()))

    tree.plug("1-1", "0403:6001", ttys[0].removeprefix("/dev/"))
    with pytest.raises(PodFailure, match=r"its node .* has gone"):
        await node.restart_container(pods[0])


@pytest.mark.parametrize(
    "edited",
    [
        ["new: {usb: {vendor: 10c4}}"],
        ["new: {path: /dev/ttyUSB*}", ZIGBEE],
        ["new: {path: /dev/bus/usb, shares: 3}"],
    ],
)
async def test_edited_config_gets_held_hardware_only_once_it_is_released(
    node, tree, serve, run, offers, discover, edited
):
    tree.plug("3-1", STICK, "ttyUSB0")
    await serve(ZIGBEE)
    pod = await run("zigbee")
    before = opened(pod)

    await serve(*edited)
    await offers("zigbee", "usb-3-1")
    await offers("new")
    await node.restart_container(pod)
    assert opened(pod) == before

    await node.delete_pod(pod)
    await offers("new", *discover(*edited).devices)
    await offers("zigbee")


async def test_shared_device_follows_the_config_while_it_is_held(node, tree, serve, run, offers):
    tree.add("/dev/fuse")
    await serve("a: {path: /dev/fuse, shares: 2}", "b: {path: /dev/fuse, shares: 2}")
    await run("a")

    await serve("a: {path: /dev/fuse, shares: 3}", "b: {path: /dev/fuse, shares: 2}")
    assert [opened(await run("a")) for _ in range(2)] == [{"/dev/fuse": "/dev/fuse"}] * 2

    await serve("renamed: {path: /dev/fuse, shares: 3}", "b: {path: /dev/fuse, shares: 2}")
    await offers("a", "fuse@a")
    await offers("b", "fuse@b")
    await offers("renamed")

    await serve("b: {path: /dev/kvm}")
    await offers("a")


async def test_restarted_container_opens_the_same_tuner_after_a_replug(node, tree, serve, run, offers):
    tree.plug("3-1", "2040:0265", serial="A")
    tree.bind_to_device("3-1", "dvb/adapter0/dvr0")
    await serve("tv: {usb: {vendor: 2040}}")
    pod = await run("tv")
    tree.unplug("3-1")
    await offers("tv")

    raw = tree.plug("1-2", "2040:0265", serial="A")
    tree.bind_to_device("1-2", "dvb/adapter1/dvr0")
    await serve("tv: {usb: {vendor: 2040}}")
    await offers("tv", "usb-2040-A")
    await node.restart_container(pod)

    assert set(opened(pod).values()) == {raw, "/dev/dvb/adapter1/dvr0"}


async def test_stick_is_offered_when_udev_has_handled_it_and_keeps_its_attributes_while_held(node, tree, entry):
    tree.plug("3-1", STICK, "ttyUSB0")
    await node.start_agent(entry("a: {udev: {ROLE: meter}, attributes: {room: cellar}}"), api="dra")
    tree.handle_with_udev("3-1", "ttyUSB0", ROLE="meter")
    await node.until(lambda: node.published(NAME))
    pod = await node.run_pod(claims=[node.claim(Request(NAME, "a", attributes={"room": "cellar"}))])

    await node.stop_agent()
    await node.start_agent(entry("b: {path: /dev/kvm}"), api="dra")

    [device] = node.published(NAME).values()
    assert (opened(pod), device["attributes"]["room"]) == ({"/dev/ttyUSB0": "/dev/ttyUSB0"}, {"string": "cellar"})
