import sys
from pathlib import Path

import pytest

from devlet.config import load_config, load_driver
from devlet.model.errors import ConfigError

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
    assert refusal("drivers: [{type: fgpa}]").endswith("did you mean 'fpga'?")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (DRIVER + "    def prepare(self:", "7: syntax error"),
        (DRIVER + "import absent_sdk", "7: No module named 'absent_sdk'; correct the import, or install"),
        (DRIVER + "import json\njson.loads('')", "8: importing the driver raised JSONDecodeError"),
        (DRIVER + "raise SystemExit(3)", "7: importing the driver raised SystemExit: 3"),
        (DRIVER + "\0", "1: "),
        (DRIVER.replace("name =", "title ="), "4: the driver Fpga has no name"),
        (DRIVER.replace("fpga.example", "FPGA"), "5: 'FPGA.com' cannot be a driver's name"),
        (DRIVER.replace("example.com", "kubernetes.io"), "5: 'fpga.kubernetes.io' cannot be a domain"),
        (DRIVER.replace("discover", "discvoer"), "4: Fpga has no discover()"),
        (DRIVER + "    def prepare(self): ...", "7: Fpga.prepare cannot be called as a hook"),
        (DRIVER + "    def __init__(self, port): ...", "7: Fpga() needs arguments"),
        (DRIVER + "    apis = 'dra'", "7: apis is 'dra'; use a list"),
        (DRIVER + "    apis = []", "7: apis is []"),
        (DRIVER + "    rescan_seconds = 0", "7: rescan_seconds is 0"),
        (DRIVER + "    watch_paths = '/dev'", "7: watch_paths is '/dev'; use a list"),
        (DRIVER + "    watch_paths = ['dev']", "7: watch_paths is ['dev']"),
        (DRIVER + "    settings: Absent", "7: the type of Fpga.settings cannot be found"),
        (DRIVER + "    settings: int", "7: Fpga.settings cannot be used"),
        (DRIVER + SETTINGS + "    size: complex", "7: Fpga.settings cannot be used: Settings.size: complex"),
        (DRIVER + SETTINGS + "    name: str", "7: the setting 'name' is one of devlet's own keys"),
        (DRIVER + SETTINGS + "    port: str", "4: port is missing; set it to text, in a file given with --config"),
        (DRIVER.replace("Driver)", "Driver[int])"), "4: the parameters of Fpga cannot be used"),
    ],
)
def test_mistake_in_a_driver_is_reported_at_its_line(failure, source, expected):
    assert failure(source).startswith(f"fpga.py:{expected}")


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("fpga.py:FPGA", "fpga.py has no class 'FPGA'; did you mean 'Fpga'?"),
        ("fpga.py", "no class is named; write it like 'fpga.py:Fpga'"),
        ("fpga.py:dataclasses", "dataclasses in fpga.py is not a driver"),
        ("absent.py:Fpga", "cannot read absent.py (No such file or directory)"),
        ("absent.module:Fpga", "there is no module 'absent.module'"),
        ("./fpga:Fpga", "'./fpga' is not a module's name"),
    ],
)
def test_wrong_reference_is_named(failure, reference, expected):
    assert failure(DRIVER, reference).startswith(f"{reference}: {expected}")


def test_failure_inside_an_installed_module_is_placed_there(write, refusal):
    write("vendor_pack/__init__.py", "from . import boards")
    write("vendor_pack/boards.py", "\nimport absent_sdk")
    sys.path.append(str(Path.cwd()))
    assert refusal("drivers: [{type: 'vendor_pack:Fpga'}]").startswith("vendor_pack/boards.py:2: No module named")


def test_properties_are_left_until_they_have_a_value(write):
    write("fpga.py", DRIVER + "    watch_paths = property(lambda self: [self.settings.folder])")
    assert load_driver("fpga.py:Fpga").api == "both"
