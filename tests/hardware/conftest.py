import pytest

from dev.harness.recording import lab_recording
from devlet.platform.root import HostRoot


@pytest.fixture
def root(tmp_path):
    """A host root with what a real kernel and udev described. tests/recordings/README.md lists the hardware."""
    lab_recording().unpack(tmp_path)
    return HostRoot(tmp_path)
