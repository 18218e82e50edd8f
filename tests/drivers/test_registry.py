"""A built-in driver is one folder and one line in the registry."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from devlet import drivers
from devlet.cli.app import app
from devlet.config import load_config
from devlet.model.errors import ConfigError

DRIVER = """
from dataclasses import dataclass

import devlet
from devlet.model.extensions import ChecksEntry
from devlet.model.schema import Invalid


@dataclass(frozen=True)
class Settings:
    band: int = 1


class Radios(devlet.Driver[None], ChecksEntry):
    name = "radio.example.com"
    fixed_resources = ["radio"]
    settings: Settings

    @classmethod
    def check_entry(cls, name, settings):
        if settings.band == 13:
            raise Invalid(("band",), f"{name} cannot use band 13; choose another")

    def discover(self):
        yield devlet.Device("r0", "radio", edits=devlet.Edits(env={"BAND": str(self.settings.band)}))

    def manifests(self):
        return devlet.Manifests(mounts=[devlet.Mount("/lib/firmware/radio", read_only=True)])
"""
COMMANDS = """
import click

COMMANDS = [click.Command("tune", help="Tune a radio.")]
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Takes the two steps, and gives a config that uses the new driver."""
    (folder := tmp_path / "drivers/radio").mkdir(parents=True)
    (folder / "__init__.py").write_text(DRIVER)
    (folder / "commands.py").write_text(COMMANDS)
    monkeypatch.setattr(drivers, "__path__", [*drivers.__path__, str(folder.parent)])
    monkeypatch.setitem(drivers.BUILT_IN, "radio", "devlet.drivers.radio:Radios")
    (tmp_path / "devlet.yaml").write_text("drivers:\n  - type: radio\n    band: 2\n")
    yield tmp_path / "devlet.yaml"
    for name in ("devlet.drivers.radio", "devlet.drivers.radio.commands"):
        sys.modules.pop(name, None)
    vars(drivers).pop("radio", None)


def output_of(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


async def test_new_driver_serves_a_pod(config, node):
    await node.start_agent(*load_config(config))
    pod = await node.run_pod(limits={"radio.example.com/radio": 1})
    assert pod.main.env == {"BAND": "2"}


def test_new_drivers_own_check_is_reported_at_the_line(config):
    config.write_text(config.read_text().replace("2", "13"))
    with pytest.raises(ConfigError, match=r"devlet\.yaml:3: radio\.example\.com .* 13"):
        load_config(config)


def test_new_driver_is_in_the_json_schema(config):
    schema = json.loads(output_of("schema"))
    assert schema["definitions"]["radio"]["properties"]["band"]["default"] == 1


def test_new_driver_gets_manifests(config):
    objects = {
        each["kind"]: each for each in yaml.safe_load_all(output_of("manifests", f"--config={config}", "--image=i"))
    }
    volumes = objects["DaemonSet"]["spec"]["template"]["spec"]["volumes"]
    assert "/lib/firmware/radio" in [each["hostPath"]["path"] for each in volumes if "hostPath" in each]
    assert objects["DeviceClass"]["metadata"]["name"].endswith("radio.example.com")


def test_new_drivers_command_gets_the_options_that_find_the_agent(config):
    assert re.search(r"tune +Tune a radio", output_of("--help"))
    assert "--kubelet-dir" in output_of("tune", "--help")


def test_no_other_package_names_a_drivers_module_or_a_plugin_that_a_driver_reads():
    folder = Path(drivers.__file__).parent
    named = re.compile(r"devlet\.drivers\.\w|generic-device-plugin|smarter-device|simple-device")
    others = [file for file in folder.parent.rglob("*.py") if folder not in file.parents]
    assert [str(file) for file in others if named.search(file.read_text())] == []
