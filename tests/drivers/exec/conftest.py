import pytest

from tests.drivers.exec.scripts import Script


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path / "project")
