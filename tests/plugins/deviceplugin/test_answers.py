import pytest

from devlet import DeviceNode, Edits
from devlet.plugins.deviceplugin.answers import difference


@pytest.mark.parametrize(
    ("current", "differs"),
    [
        (DeviceNode("/dev/fuse", "/dev/fuse"), False),
        (DeviceNode("/dev/other"), False),
        (DeviceNode("/dev/fuse", "/dev/other"), True),
        (DeviceNode("/dev/fuse", "/dev/fuse", "r"), True),
    ],
)
def test_naming_the_default_container_path_is_no_difference(current, differs):
    answered = Edits(device_nodes=[DeviceNode("/dev/fuse")])
    assert bool(difference(answered, Edits(device_nodes=[current]))) == differs
