"""A container that is given two devices has both, or does not start and says why."""

import stat

import pytest

from devlet.sim import PodFailure, Request
from tests.drivers.host.test_recipes import BLOCKS

NAME = "home.example.com"


@pytest.fixture(params=["device-plugin", "dra"])
def api(request):
    return request.param


@pytest.fixture
def run(node, entry, api):
    """Serves the resource, and runs a pod that asks for `count` of it."""

    async def run_pod(resource, count=2):
        await node.start_agent(entry(resource), api=api)
        name = resource.partition(":")[0]
        if api == "dra":
            return await node.run_pod(claims=[node.claim(Request(NAME, name, count=count))])
        return await node.run_pod(limits={f"{NAME}/{name}": count})

    return run_pod


def opened(pod):
    return {inside: node.host_path for inside, node in pod.main.device_nodes.items()}


def recipe(text):
    return next(block for block in BLOCKS if text in block)


async def test_camera_recipe_gives_two_cameras_that_keep_their_paths(node, tree, run):
    for name, number in (("a", 4), ("b", 2)):
        tree.add(f"/dev/video{number}")
        tree.link(f"/dev/v4l/by-id/usb-{name}-video-index0", f"../../video{number}")
    pod = await run(recipe("/dev/v4l/by-id/"))
    assert opened(pod) == {"/dev/video0": "/dev/video4", "/dev/video1": "/dev/video2"}

    await node.stop_agent()
    await node.start_agent_from(tree.root.parent / "devlet.yaml")
    await node.restart_container(pod)
    assert opened(pod) == {"/dev/video0": "/dev/video4", "/dev/video1": "/dev/video2"}


@pytest.mark.parametrize("numbers", [(128,), (128, 129), (129, 130)])
async def test_video_recipe_gives_each_gpu_once(node, tree, run, numbers):
    gpus = [f"/dev/dri/renderD{number}" for number in numbers]
    tree.add(*gpus)
    pod = await run(recipe("containerPath: /dev/dri/renderD128"), count=4 * len(gpus))
    assert opened(pod) == dict(zip(["/dev/dri/renderD128", "/dev/dri/renderD129"], gpus, strict=False))


async def test_nodes_of_one_sound_card_keep_one_number_and_a_shared_member_comes_once(tree, run):
    tree.add("/dev/snd/timer", *(f"/dev/snd/{name}" for n in (3, 5) for name in (f"controlC{n}", f"pcmC{n}D0c")))
    pod = await run(
        "card: {group: [{path: /dev/snd/controlC*, containerPath: /dev/snd/controlC0},"
        " {path: /dev/snd/pcmC*D0c, containerPath: /dev/snd/pcmC0D0c}, {path: /dev/snd/timer, shared: true}]}"
    )
    names = {inside.removeprefix("/dev/snd/"): host.removeprefix("/dev/snd/") for inside, host in opened(pod).items()}
    assert names == {
        "controlC0": "controlC3",
        "pcmC0D0c": "pcmC3D0c",
        "controlC1": "controlC5",
        "pcmC1D0c": "pcmC5D0c",
        "timer": "timer",
    }


@pytest.mark.parametrize(
    ("resource", "place"),
    [
        ("disk: {mounts: [{path: /srv/disk*, containerPath: /data}]}", "/data"),
        ("line: [{path: /dev/a, env: {LINE: a}}, {path: /dev/b, env: {LINE: b}}]", "LINE"),
    ],
)
async def test_mount_or_variable_that_two_devices_need_is_refused_by_name(tree, run, resource, place):
    tree.add("/dev/a", "/dev/b", "/srv/disk0/file", "/srv/disk1/file")
    with pytest.raises(PodFailure, match=f"devices .+ and .+ {place}"):
        await run(resource)


@pytest.mark.parametrize("api", ["device-plugin"])
async def test_node_that_has_gone_cannot_be_opened_until_it_is_back(node, tree, run):
    tree.plug("1-1", "046d:085e", "video0", "hidraw0")
    pod = await run("webcam: {usb: {vendor: 046d}}", count=1)
    first = opened(pod)

    tree.unbind("1-1")
    await node.restart_container(pod)
    for inside in ("/dev/video0", "/dev/hidraw0"):
        status = node.path(opened(pod)[inside]).stat()
        assert (stat.S_IFMT(status.st_mode), status.st_rdev) == (stat.S_IFCHR, 0)

    tree.bind("1-1", "video0")
    await node.restart_container(pod)
    assert opened(pod)["/dev/video0"] == first["/dev/video0"]


async def test_container_names_the_device_whose_required_node_has_gone(node, tree, run, api):
    tree.plug("3-1", "10c4:ea60", "ttyUSB0", serial="A")
    pod = await run("zigbee: {usb: {vendor: 10c4}, ttyPath: /dev/zigbee}", count=1)
    before = [file.read_bytes() for file in node.cdi_files()]

    tree.unbind("3-1")
    await node.until(lambda: api != "dra" or before != [file.read_bytes() for file in node.cdi_files()])
    with pytest.raises(PodFailure, match=r"device usb-10c4-A .*/dev/ttyUSB0"):
        await node.restart_container(pod)
