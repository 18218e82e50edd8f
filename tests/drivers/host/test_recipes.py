"""Each YAML block of docs/host.md, on one well-equipped pretend machine."""

import re
from pathlib import Path

import pytest

from devlet.sim import Request

NAME = "home.example.com"
PAGE = (Path(__file__).parents[3] / "docs/host.md").read_text()
BLOCKS = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
ZIGBEE = {"/dev/bus/usb/001/002", "/dev/zigbee"}
SOUND = {"/dev/snd/controlC1", "/dev/snd/pcmC1D0c"}
EXPECTED = [
    {
        "fuse": {"/dev/fuse"},
        "serial": {"/dev/ttyACM0"},
        "zigbee": ZIGBEE,
        "coral": {"/dev/bus/usb/002/004"},
        "fpga": {"/dev/accel/accel0"},
    },
    {"zigbee": ZIGBEE},
    {"fuse": {"/dev/fuse"}, "tun": {"/dev/net/tun"}, "kvm": {"/dev/kvm"}},
    {"video": {"/dev/dri/renderD128"}},
    {"video": {"/dev/dri/card1", "/dev/dri/renderD129"}},
    {"rocm": {"/dev/dri/renderD129", "/dev/kfd"}},
    {"camera": {"/dev/video0"}},
    {"camera": {"/dev/video0"}},
    {"webcam": {"/dev/bus/usb/001/003", "/dev/video2", "/dev/video3", *SOUND}},
    {"capture": {*SOUND, "/dev/snd/timer"}},
    {"meter": {"/dev/meter"}},
    {"serial": {"/dev/ttyACM0"}},
]


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize(
    ("block", "expected"), [*zip(BLOCKS, EXPECTED, strict=True)], ids=["+".join(e) for e in EXPECTED]
)
async def test_recipe_gives_a_pod_its_nodes(node, tree, entry, block, expected, api):
    tree.plug("1-1", "10c4:ea60", "ttyUSB0", serial="00aa11bb")
    tree.plug("1-2", "046d:085e", "video2", "video3", "snd/controlC1", "snd/pcmC1D0c")
    tree.plug("2-1", "1a6e:089a")
    tree.plug("2-2", "2341:0043", "ttyACM0")
    tree.insert("0000:00:02.0", "8086:46d1", "dri/card1", "dri/renderD129", driver="i915")
    tree.insert("0000:03:00.0", "10ee:5000", "accel/accel0", class_="120000")
    tree.add("/dev/fuse", "/dev/net/tun", "/dev/kvm", "/dev/kfd", "/dev/snd/timer", "/usr/share/alsa/alsa.conf")
    for index in (0, 1):
        tree.link(f"/dev/v4l/by-id/usb-046d_Logitech_BRIO-video-index{index}", f"../../video{index + 2}")
    tree.add("/dev/video4")
    tree.handle_with_udev("2-2", "ttyACM0", ID_SERIAL_SHORT="A50285BI")
    tree.link("/dev/v4l/by-path/platform-vivid.0-video-index0", "../../video4")
    await node.start_agent(entry(block.rpartition("resources:\n")[2]), api=api)

    given = {}
    for resource in expected:
        if api == "dra":
            pod = await node.run_pod(claims=[node.claim(Request(NAME, resource))])
        else:
            pod = await node.run_pod(limits={f"{NAME}/{resource}": 1})
        given[resource] = set(pod.main.device_nodes)

    assert given == expected
