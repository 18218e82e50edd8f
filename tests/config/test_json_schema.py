import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
import yaml
from click.testing import CliRunner
from jsonschema import Draft7Validator
from msgspec import Meta

from devlet.cli.app import app
from devlet.config.json_schema import config_schema, schema_of
from devlet.model.schema import shape_of

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft7Validator(config_schema())
HOST = "{type: host, name: a.example.com, resources: {r: %s}}"
MOCK = "{type: mock, name: a.example.com, resources: {r: %s}}"


def published_configs():
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.yaml")]):
        text = path.read_text()
        blocks = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL) if path.suffix == ".md" else [text]
        for number, block in enumerate(blocks):
            if re.search("^drivers:", block, re.MULTILINE):
                yield pytest.param(block, id=f"{path.name}-{number}")


def complaints(text):
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(yaml.safe_load(text))]


def test_command_prints_the_committed_schema():
    printed = CliRunner().invoke(app, ["schema"]).stdout
    Draft7Validator.check_schema(json.loads(printed))
    assert printed == (ROOT / "devlet.schema.json").read_text(), "run: devlet schema > devlet.schema.json"


@pytest.mark.parametrize("text", list(published_configs()))
def test_config_in_the_manual_or_the_examples_is_valid(text):
    assert complaints(text) == []


@pytest.mark.parametrize(
    "entry",
    [
        HOST % "{usb: {vendor: 0403, product: 6001, serial: 12345, port: 3-1}}",
        HOST % "{usb: [{vendor: 0x10C4}, {vendor: 1a6e, product: 089a}], tty_path: /dev/zigbee}",
        HOST % "{pci: {vendor: 8086, class: 0300}}",
        HOST % "[{path: /dev/fuse, shares: '10'}, {group: [/dev/a, {path: /dev/b, optional: 'yes'}]}]",
        HOST % "{path: /dev/kvm, shares: , mounts: , env: {DEBUG: 1, FAST: true}}",
        MOCK % "",
        MOCK % "{count: '0x10', numa_node: 0, attributes: {fw: 1.10, ecc: true}, capacity: {cores: 1.5}}",
        "{type: volumes}",
        "{type: volumes, api: , domain: example.com, match: 101234567, when: {names: ci-*, labels: {gpu: true}}}",
    ],
)
def test_what_the_loader_takes_is_valid(load, entry):
    text = f"x-anchors: [1]\ndrivers:\n- {entry}\n"
    assert load(text)
    assert complaints(text) == []


def test_other_drivers_may_have_any_settings():
    assert complaints("drivers: [{type: 'radio.py:Radio', serialPort: /dev/ttyUSB0, bands: [1, 2]}]") == []


@pytest.mark.parametrize(
    "text",
    [
        "driver: [{type: volumes}]",
        "drivers: []",
        "drivers: {type: volumes}",
        "drivers: [{name: a.example.com}]",
        "drivers: [{type: volumes, name: My Volumes}]",
        "drivers: [{type: volumes, api: dp}]",
        "drivers: [{type: volumes, folder: /dev}]",
        "drivers: [{type: volumes, match: [a, b]}]",
        "drivers: [{type: volumes, when: {name: a}}]",
        "drivers: [{type: mock, resources: {r: }}]",
        "drivers: [{type: mock, name: a.example.com}]",
        "drivers: [{type: host, name: a.example.com, resources: {}}]",
        "drivers: [{type: host, name: a.example.com, resources: [{path: /dev/kvm}]}]",
        *(f"drivers: [{MOCK % keys}]" for keys in ["{cuont: 1}", "{count: -1}", "{count: two}", "{count: 1.5}"]),
        *(
            f"drivers: [{HOST % rule}]"
            for rule in [
                "/dev/kvm",
                "{pth: /dev/kvm}",
                "{path: /dev/kvm, shares: 0}",
                "{usb: '10c4:ea60'}",
                "{usb: {vendorId: 10c4}}",
                "{group: [{optional: true}]}",
                "{group: [{path: /dev/a, optional: maybe}]}",
            ]
        ),
    ],
)
def test_typical_mistake_is_marked_as_well_as_refused(refusal, text):
    assert refusal(text)
    assert complaints(text)


@dataclass
class Radio:
    serial_port: str
    band: tuple[Annotated[float, Meta(gt=0)], float] = (1, 2)
    width: Literal[20, 40] = 20


@pytest.mark.parametrize(
    ("data", "valid"),
    [
        ({"serialPort": "a", "band": [2.4, "2.5"], "width": "40"}, True),
        ({"serial_port": "a", "width": None}, True),
        ({}, False),
        ({"serialPort": "a", "band": [2.4]}, False),
        ({"serialPort": "a", "band": [0, 1]}, False),
        ({"serialPort": "a", "width": 30}, False),
    ],
)
def test_types_that_no_built_in_driver_uses_yet_have_a_schema(data, valid):
    assert Draft7Validator(schema_of(shape_of(Radio))).is_valid(data) == valid
