import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import devlet
from devlet.config import When, entry_for, load_config
from devlet.model.errors import ConfigError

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
    ("content", "expected"),
    [
        ("- a", "1: the file is not a mapping"),
        ("driver: []", "1: unknown key 'driver'; did you mean 'drivers'?"),
        ("drivers:", "1: no drivers are listed"),
        ("type: mock", "1: this is one driver's entry"),
        ("apiVersion: v1\nkind: ConfigMap", "1: this is a Kubernetes object"),
        ("drivers:\n  - mock", "2: this entry has no 'type'"),
        ("drivers:\n  - name: a\n    type: mokc", "3: unknown driver type 'mokc'; did you mean 'mock'?"),
        ("drivers:\n  - type: [mock]", "2: type is a list of 1; use text"),
        ("drivers:\n  - type: mock", "2: the driver Mock has no name"),
        ("drivers:\n  - type: mock\n    name: a", "2: resources is missing"),
        (ONE + "    domian: x", "5: unknown key 'domian'; did you mean 'domain'?"),
        (ONE + "    resource: x", "5: unknown key 'resource'; did you mean 'resources'?"),
        (ONE + "    api: dp", "5: api is 'dp'; use 'device-plugin' or 'dra' or 'both'"),
        (ONE + "    domain: kubernetes.io", "5: 'kubernetes.io' cannot be a domain"),
        (ONE + "    when:\n      name: a", "6: unknown key 'name' in when; did you mean 'names'?"),
        (ONE + "    when:\n      labels:\n        a.b/c: x y", "7: when.labels.a.b/c: no label can have the value"),
        (ONE.replace("a.example", "A_example"), "3: 'A_example.com' cannot be a driver's name"),
        (ONE + MOCK, "6: the entry at devlet.yaml:2 always wins the name 'a.example.com'"),
        (f"{ONE}    when: {{names: a}}\n{MOCK}    when: {{names: [a]}}", "7: the entry at devlet.yaml:2 always wins"),
        (f"drivers:\n  - type: {__name__}:Usb\n    vendor: a\n    api: both", "4: api is 'both', but Usb serves only"),
    ],
)
def test_mistake_is_reported_at_its_line(refusal, content, expected):
    assert refusal(content).startswith(f"devlet.yaml:{expected}")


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
