import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import devlet
from devlet.config import When, entry_for, load_config
from devlet.model.errors import ConfigError
from tests.config.conftest import assert_names

ROOT = Path(__file__).parents[2]
MOCK = "  - type: mock\n    name: a.example.com\n    resources: {gpu: {}}\n"
ONE = f"drivers:\n{MOCK}"


@dataclass
class UsbSettings:
    vendor: str
    product: str = ""


class Usb(devlet.Driver):
    name = "usb.example.com"
    apis = ("dra",)
    settings: UsbSettings

    def discover(self):
        return []


def test_entry_has_defaults_and_its_place(load):
    [entry] = load(ONE)
    assert (entry.name, entry.domain, entry.api, entry.when) == ("a.example.com", "a.example.com", "both", When())
    assert entry.place == "devlet.yaml:2"


def test_entries_share_a_name_if_the_earlier_is_for_some_nodes(load):
    first, second = load(f"{ONE}    when: {{names: ci-*, labels: {{rack: 010, gpu: true}}}}\n{MOCK}    api: dra\n")
    assert first.when == When(("ci-*",), {"rack": "010", "gpu": "true"})
    assert (second.when, second.api) == (When(), "dra")


def test_ids_written_without_quotes_stay_as_written(load):
    [entry] = load(f"drivers: [{{type: '{__name__}:Usb', vendor: 0403, product: 2838}}]")
    assert entry.settings == UsbSettings("0403", "2838")


@pytest.mark.parametrize(
    ("content", "line", "named"),
    [
        ("- a", 1, ["mapping", "'drivers:'"]),
        ("driver: []", 1, ["'driver'", "'drivers'"]),
        ("drivers:", 1, ["no drivers"]),
        ("type: mock", 1, ["entry", "'drivers:'"]),
        ("apiVersion: v1\nkind: ConfigMap", 1, ["Kubernetes object"]),
        ("drivers:\n  - mock", 2, ["'type'"]),
        ("drivers:\n  - name: a\n    type: mokc", 3, ["'mokc'", "'mock'"]),
        ("drivers:\n  - type: [mock]", 2, ["type", "list", "text"]),
        ("drivers:\n  - type: mock", 2, ["Mock", "'name'"]),
        ("drivers:\n  - type: mock\n    name: a", 2, ["resources", "missing"]),
        (ONE + "    domian: x", 5, ["'domian'", "'domain'"]),
        (ONE + "    resource: x", 5, ["'resource'", "'resources'"]),
        (ONE + "    api: dp", 5, ["'dp'", "'device-plugin'", "'dra'", "'both'"]),
        (ONE + "    domain: kubernetes.io", 5, ["'kubernetes.io'", "domain"]),
        (ONE + "    when:\n      name: a", 6, ["'name'", "when", "'names'"]),
        (ONE + "    when:\n      labels:\n        a.b/c: x y", 7, ["when.labels.a.b/c", "'x y'"]),
        (ONE.replace("a.example", "A_example"), 3, ["'A_example.com'", "driver's name"]),
        (ONE + MOCK, 6, ["devlet.yaml:2", "'a.example.com'"]),
        (f"{ONE}    when: {{names: a}}\n{MOCK}    when: {{names: [a]}}", 7, ["devlet.yaml:2", "'a.example.com'"]),
        (f"drivers:\n  - type: {__name__}:Usb\n    vendor: a\n    api: both", 4, ["'both'", "Usb", "'dra'"]),
    ],
)
def test_mistake_is_reported_at_its_line(refusal, content, line, named):
    assert_names(refusal(content), f"devlet.yaml:{line}", named)


def test_entry_for_takes_settings_as_keys_a_mapping_or_an_object():
    for overrides in ({"vendor": "1"}, {"settings": {"vendor": "1"}}, {"settings": UsbSettings("1")}):
        entry = entry_for(Usb, name="b.example.com", when=When(("a",)), **overrides)
        assert (entry.settings, entry.api, entry.when) == (UsbSettings("1"), "dra", When(("a",)))
        assert entry.domain == "b.example.com"
    with pytest.raises(ConfigError, match=r"test_loading\.py:\d+: vendor is missing"):
        entry_for(Usb)


def test_examples_in_the_reference_load(write, load, refusal):
    page = (ROOT / "docs/config.md").read_text()
    write("radio.py", *re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 6
    assert all(load(example) for example in examples if not example.startswith("apiVersion"))
    assert refusal(examples[0].replace("count", "cuont")) in page
    odd = next(example for example in examples if "channels" in example).replace("4", "3")
    assert refusal(odd) == "devlet.yaml:4: channels: they come in pairs; use an even number"


@pytest.mark.parametrize("name", ["mock.yaml", "simple-device-plugin.yaml"])
def test_example_files_load(name):
    [entry] = load_config(ROOT / "examples" / name)
    assert not entry.warnings


def test_loading_imports_only_what_the_config_uses(write):
    write("d.py", "import devlet\nclass D(devlet.Driver):\n  name = 'd'\n  def discover(self): ...")
    write("c.yaml", "drivers: [{type: 'd.py:D'}]")
    script = "import sys, devlet.config; devlet.config.load_config('c.yaml'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert not {"devlet.drivers.mock", "importlib.metadata", "difflib", "grpclib"} & set(modules)
