import pytest

from devlet import Device, DeviceNode, Edits, Mount
from devlet.model.clashes import Clash, resolve_clashes
from devlet.model.edits import NO_EDITS, path_inside


def paths_of(*devices):
    """Each device is its container paths. Every node has a host path of its own."""
    made = [
        Device(f"d{n}", "r", edits=Edits(device_nodes=[DeviceNode(f"/dev/{n}-{i}", p) for i, p in enumerate(paths)]))
        for n, paths in enumerate(devices)
    ]
    return [[path_inside(node) for node in edits.device_nodes] for edits in resolve_clashes(made, NO_EDITS).values()]


@pytest.mark.parametrize(
    ("path", "second"),
    [
        ("/dev/video9", "/dev/video10"),
        ("/dev/i2c-1", "/dev/i2c-2"),
        ("/dev/bus/usb/001/002", "/dev/bus/usb/001/003"),
        ("/dev/snd/pcmC0D3p", "/dev/snd/pcmC1D3p"),
        ("/dev/v4l/zigbee", "/dev/v4l/zigbee1"),
    ],
)
def test_second_node_at_a_path_gets_the_next_number(path, second):
    assert paths_of([path], [path]) == [[path], [second]]


def test_moved_node_takes_no_path_that_another_asks_for():
    assert paths_of(["/v0"], ["/v0"], ["/v1"], ["/./v0"]) == [["/v0"], ["/v2"], ["/v1"], ["/v3"]]
    assert paths_of(["/v0", "/v1"], ["/v0", "/v1"]) == [["/v0", "/v1"], ["/v2", "/v3"]]
    assert paths_of(["/v0", "/v0", "/v0"]) == [["/v0", "/v1", "/v2"]]


def test_variable_that_prepare_sets_is_no_clash():
    devices = [Device(id, "r", edits=Edits(env={"GPU": id})) for id in "ab"]
    assert [edits.env for edits in resolve_clashes(devices, Edits(env={"GPU": "a,b"})).values()] == [{"GPU": "a,b"}] * 2
    with pytest.raises(Clash, match="GPU"):
        resolve_clashes(devices, NO_EDITS)


def test_mount_over_another_devices_node_is_a_clash():
    node, mount = Edits(device_nodes=["/dev/x"]), Edits(mounts=[Mount("/srv/x", "/dev/x")])
    with pytest.raises(Clash, match="/dev/x"):
        resolve_clashes([Device("a", "r", edits=node), Device("b", "r", edits=mount)], NO_EDITS)
