import sys
from pathlib import Path

import pytest

from devlet.config import load_config, load_driver
from devlet.model.errors import ConfigError
from tests.config.conftest import assert_names

DRIVER = """\
from __future__ import annotations
import dataclasses, devlet

class Fpga(devlet.Driver):
    name = "fpga.example.com"
    def discover(self): ...
"""
SETTINGS = "    settings: Settings\n@dataclasses.dataclass\nclass Settings:\n"


@pytest.fixture
def failure(write, tmp_path):
    def failure(source, reference="fpga.py:Fpga"):
        write("fpga.py", source)
        with pytest.raises(ConfigError) as caught:
            load_driver(reference)
        message = str(caught.value).replace(f"{tmp_path}/", "")
        assert message.isprintable()
        assert "; " in message
        return message

    return failure


def test_driver_file_loads_with_default_settings_and_leaves_nothing_behind(write, tmp_path):
    write("fpga.py", DRIVER + "    host: OnlyForTypeCheckers\n" + SETTINGS + "    size: int = 3")
    entry = load_driver("fpga.py:Fpga")
    assert (entry.name, entry.settings.size, entry.place) == ("fpga.example.com", 3, f"{tmp_path}/fpga.py:4")
    assert [path.name for path in tmp_path.iterdir()] == ["fpga.py"]


def test_driver_file_is_beside_the_config_imports_its_neighbours_and_hides_no_module(write):
    write("etc/json.py", DRIVER + "import json, vendor_sdk\nFpga.seen = json.loads(vendor_sdk.TEXT)")
    write("etc/vendor_sdk.py", "TEXT = '7'")
    config = write("etc/devlet.yaml", "drivers: [{type: 'json.py:Fpga'}, {type: 'json.py:Fpga', name: other}]")
    first, second = load_config(config)
    assert first.driver is second.driver
    assert first.driver.seen == 7


def test_installed_driver_is_found_by_module_or_entry_point(write, load, refusal, tmp_path):
    write("site/vendor_fpga.py", DRIVER)
    write("site/vendor-1.dist-info/METADATA", "Name: vendor\nVersion: 1\n")
    write("site/vendor-1.dist-info/entry_points.txt", "[devlet.drivers]\nfpga = vendor_fpga:Fpga\n")
    sys.path.append(str(tmp_path / "site"))
    assert load("drivers: [{type: fpga}]")[0].driver is load_driver("vendor_fpga:Fpga").driver
    assert_names(refusal("drivers: [{type: fgpa}]"), "devlet.yaml:1", ["'fgpa'", "'fpga'"])


@pytest.mark.parametrize(
    ("source", "line", "named"),
    [
        (DRIVER + "    def prepare(self:", 7, ["syntax"]),
        (DRIVER + "import absent_sdk", 7, ["'absent_sdk'", sys.executable]),
        (DRIVER + "import json\njson.loads('')", 8, ["JSONDecodeError"]),
        (DRIVER + "raise SystemExit(3)", 7, ["SystemExit: 3"]),
        (DRIVER + "\0", 1, ["null bytes"]),
        (DRIVER.replace("name =", "title ="), 4, ["Fpga", "'name'"]),
        (DRIVER.replace("fpga.example", "FPGA"), 5, ["'FPGA.com'", "driver's name"]),
        (DRIVER.replace("example.com", "kubernetes.io"), 5, ["'fpga.kubernetes.io'", "domain"]),
        (DRIVER.replace("discover", "discvoer"), 4, ["Fpga", "discover()"]),
        (DRIVER + "    def prepare(self): ...", 7, ["Fpga.prepare", "(self, allocation)"]),
        (DRIVER + "    def __init__(self, port): ...", 7, ["Fpga()", "arguments"]),
        (DRIVER + "    apis = 'dra'", 7, ["apis", "'dra'", "list"]),
        (DRIVER + "    apis = []", 7, ["apis", "[]"]),
        (DRIVER + "    rescan_seconds = 0", 7, ["rescan_seconds", "0"]),
        (DRIVER + "    watch_paths = '/dev'", 7, ["watch_paths", "'/dev'", "list"]),
        (DRIVER + "    watch_paths = ['dev']", 7, ["watch_paths", "['dev']", "absolute"]),
        (DRIVER + "    watch_subsystems = 'usb'", 7, ["watch_subsystems", "'usb'", "list"]),
        (DRIVER + "    settings: Absent", 7, ["Fpga.settings", "'Absent'"]),
        (DRIVER + "    settings: int", 7, ["Fpga.settings", "dataclass"]),
        (DRIVER + SETTINGS + "    size: complex", 7, ["Fpga.settings", "Settings.size", "complex"]),
        (DRIVER + SETTINGS + "    name: str", 7, ["setting", "'name'"]),
        (DRIVER + SETTINGS + "    port: str", 4, ["port", "--config"]),
        (DRIVER.replace("Driver)", "Driver[int])"), 4, ["parameters", "Fpga"]),
    ],
)
def test_mistake_in_a_driver_is_reported_at_its_line(failure, source, line, named):
    assert_names(failure(source), f"fpga.py:{line}", named)


@pytest.mark.parametrize(
    ("reference", "named"),
    [
        ("fpga.py:FPGA", ["'FPGA'", "'Fpga'"]),
        ("fpga.py", ["'fpga.py:Fpga'"]),
        ("fpga.py:dataclasses", ["dataclasses", "devlet.Driver"]),
        ("absent.py:Fpga", ["absent.py", "No such file or directory"]),
        ("absent.module:Fpga", ["'absent.module'", "install"]),
        ("./fpga:Fpga", ["'./fpga'", "module:Class"]),
    ],
)
def test_wrong_reference_is_named(failure, reference, named):
    assert_names(failure(DRIVER, reference), reference, named)


def test_failure_inside_an_installed_module_is_placed_there(write, refusal):
    write("vendor_pack/__init__.py", "from . import boards")
    write("vendor_pack/boards.py", "\nimport absent_sdk")
    sys.path.append(str(Path.cwd()))
    assert_names(refusal("drivers: [{type: 'vendor_pack:Fpga'}]"), "vendor_pack/boards.py:2", ["'absent_sdk'"])


def test_properties_are_left_until_they_have_a_value(write):
    write("fpga.py", DRIVER + "    watch_paths = property(lambda self: [self.settings.folder])")
    assert load_driver("fpga.py:Fpga").api == "both"
