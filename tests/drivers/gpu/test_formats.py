"""Reading the config of NVIDIA's device plugin, as it is and as operators keep it."""

import json

import pytest
import yaml
from click.testing import CliRunner

from devlet.agent.placement import choose
from devlet.cli.app import app
from devlet.drivers.gpu.nvidia_plugin.entries import CONFIG_LABEL
from devlet.drivers.gpu.nvidia_plugin.search import OVERRIDES
from tests.config.conftest import assert_names, load, refusal, write  # noqa: F401
from tests.drivers.compatible.test_wrapped import stream, workload

# ruff: noqa: F811
SLICED = """\
version: v1
sharing:
  timeSlicing:
    resources:
      - {name: nvidia.com/gpu, replicas: 4}
"""
FULL = """\
version: v1
flags:
  migStrategy: mixed
  nvidiaDriverRoot: /opt/driver
  nvidiaDevRoot: /
  plugin: {sharedDevicesAllocationPolicy: packed}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
      - {name: nvidia.com/gpu, replicas: 4}
      - {name: mig-1g.10gb, replicas: 2}
"""
IMAGE = "registry.example.com/nvidia/k8s-device-plugin:v1"


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for variable, *_ in OVERRIDES.values():
        monkeypatch.delenv(variable, raising=False)


def config_map(**data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "plugin"}, "data": data}


def meaning(entry):
    return entry.name, entry.domain, entry.api, entry.when, dict(entry.attributes), vars(entry.settings)


def shares(entry):
    return {name: rule.shares for name, rule in entry.settings.rules()}


def output_of(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--config=devlet.yaml"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_config_means_what_the_same_entry_does(load):
    [own] = load("""
        drivers:
          - type: gpu
            preset: nvidia
            api: device-plugin
            sharePolicy: pack
            oneShareEach: true
            nvidia: {driverRoot: /opt/driver, devRoot: /}
            resources: {gpu.shared: {shares: 4}, mig-1g.10gb.shared: {shares: 2}}
    """)
    [entry] = load(FULL)
    assert (meaning(entry), entry.warnings) == (meaning(own), ())
    assert (entry.name, entry.domain) == ("gpu.nvidia.com", "nvidia.com")


@pytest.mark.parametrize(
    ("text", "preset", "mig"),
    [
        ("version: v1", "nvidia", "ignore"),
        ("flags: {migStrategy: single}", "nvidia-single", "existing"),
        ("version: v1\nflags: {migstrategy: mixed, plugin: }\nsharing:", "nvidia", "existing"),
    ],
)
def test_mig_strategy_picks_the_preset(load, text, preset, mig):
    [entry] = load(text)
    assert (entry.settings.preset, entry.settings.nvidia.mig, entry.warnings) == (preset, mig, ())


OPERATOR = {"devicePlugin": {"config": {"name": "plugin", "default": "any", "data": {"any": SLICED}}}}
VALUES = {"migStrategy": "single", "config": {"map": {"any": SLICED}}}
ENV = [{"name": "MIG_STRATEGY", "value": "single"}]
WRAPPED = {
    "configmap": stream(config_map(any=SLICED + "flags: {migStrategy: single}")),
    "json": stream(config_map(any=json.dumps(yaml.safe_load(SLICED) | {"flags": {"migStrategy": "single"}}))),
    "variable": stream(config_map(any=SLICED + "flags: {migStrategy: none}"), workload(image=IMAGE, env=ENV)),
    "argument": stream(config_map(any=SLICED), workload(image=IMAGE, args=["--mig-strategy", "single"])),
    "values": stream(VALUES),
    "argo": stream({"apiVersion": "a/v1", "kind": "Application", "spec": {"helm": {"values": stream(VALUES)}}}),
    "operator's values": stream(OPERATOR),
    "cluster policy": stream(
        {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "spec": {"mig": {"strategy": "single"}}},
        config_map(any=SLICED, parted="version: v1\nmig-configs: {}"),
    ),
}


@pytest.mark.parametrize("form", WRAPPED)
def test_wrapped_config_means_the_same_as_the_plain_one(load, form):
    [plain], [entry] = load(SLICED + "flags: {migStrategy: single}"), load(WRAPPED[form].encode())
    assert (meaning(entry), entry.warnings) == (meaning(plain), ())


def test_plugins_own_chart_is_not_taken_for_the_operators(load):
    [entry] = load("{migStrategy: null, devicePlugin: {enabled: true}, gfd: {enabled: false}, config: {map: {}}}")
    assert entry.settings.nvidia.mig == "ignore"


def test_variable_of_the_agent_overrides_the_file(load, monkeypatch):
    monkeypatch.setenv("MIG_STRATEGY", "single")
    assert load("flags: {migStrategy: mixed}")[0].settings.preset == "nvidia-single"


SEVERAL = stream({"config": {"default": "plain", "map": {"plain": "version: v1", "1e3": SLICED, "full": FULL}}})


def test_nodes_label_picks_one_of_several_configs(load):
    entries = load(SEVERAL.encode())
    picked = [choose(entries, "n", labels) for labels in ({}, {CONFIG_LABEL: "plain"}, {CONFIG_LABEL: "1e3"})]
    assert [shares(entry) for [entry] in picked] == [{}, {}, {"gpu": 4}]

    entries = load(stream(config_map(a=SLICED, b=FULL)).encode())
    assert choose(entries, "n", {}) == []
    assert CONFIG_LABEL in entries[0].warnings[0]


@pytest.mark.parametrize("text", [FULL, "version: v1", SEVERAL], ids=["full", "bare", "several"])
def test_convert_and_manifests_keep_the_meaning(load, text):
    before = list(map(meaning, load(text.encode())))
    converted, objects = output_of("convert"), yaml.safe_load_all(output_of("manifests", "--image=i"))
    assert [each["data"]["devlet.yaml"] for each in objects if each["kind"] == "ConfigMap"] == [converted]
    assert list(map(meaning, load(converted))) == before


@pytest.mark.parametrize(
    ("text", "line", "named"),
    [
        (SLICED.replace("4}", "4, rename: half}"), 5, ["rename"]),
        (SLICED.replace("4}", "4, devices: [0]}"), 5, ["devices"]),
        (SLICED + "      - {name: nvidia.com/mig-1g.5gb, replicas: 2}", 6, ["mig-1g.5gb", "none"]),
        (SLICED + "resources: {gpus: [{pattern: '*', name: big}]}", 6, ["resources"]),
        (SLICED + "flags: {plugin: {deviceListStrategy: [cdi-cri], deviceIDStrategy: uuid}}", 6, ["deviceList"]),
        (SLICED + "flags: {migStratgy: mixed}", 6, ["migStratgy", "migStrategy"]),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_key_with_no_effect_gets_a_warning(load, text, line, named):
    [entry] = load(text)
    [warning] = entry.warnings
    assert_names(warning, f"devlet.yaml:{line}", named)
    assert shares(entry) == {"gpu": 4}


@pytest.mark.parametrize(
    ("text", "place", "named"),
    [
        (SLICED.replace("timeSlicing", "mps"), "3", ["MPS"]),
        (stream(config_map(a=SLICED, b=SLICED.replace("timeSlicing", "mps"))), "7, in b:3", ["MPS"]),
        ("version: v1\nflags: {gdsEnabled: true}", "2", ["gdsEnabled"]),
        (stream(workload(image=IMAGE, args=["--mofed-enabled"])), "12", ["mofedEnabled"]),
        ("version: v1\nimex: {channelIDs: [0]}", "2", ["imex"]),
        ("flags: {deviceDiscoveryStrategy: tegra}", "1", ["tegra"]),
        (SLICED.replace("v1", "v2"), "1", ["v2", "v1"]),
        (SLICED.replace("4", "1"), "5", ["replicas", "2"]),
        (SLICED.replace("4", "1000000"), "5", ["replicas"]),
        (SLICED.replace("nvidia.com", "amd.com"), "5", ["amd.com/gpu"]),
        ("flags: {migStrategy: both}", "1", ["both", "mixed"]),
        ("version: v1\nflags: [a]", "2", ["flags"]),
        ("flags: {nvidiaDriverRoot: run/driver}", "1", ["nvidiaDriverRoot", "absolute"]),
        ("migStrategy: none\nconfig: {name: elsewhere}", "2", ["elsewhere", "ConfigMap"]),
        (SEVERAL.replace("default: plain", "default: absent"), "2", ["absent"]),
        (
            stream(workload(image=IMAGE, env=ENV), workload(image=IMAGE, args=["--mig-strategy=mixed"])),
            "26",
            ["'mixed'", "'single'"],
        ),
        (stream(workload(image=IMAGE, env=[{"name": "MIG_STRATEGY", "valueFrom": {}}])), "12", ["MIG_STRATEGY"]),
        ("version: v1\nmig-configs: {}", "1", ["version"]),
        ("image: other\nconfig: {map: {a: b}}", "1", ["no other plugin's config"]),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_what_is_unsupported_or_wrong_is_refused_by_name(refusal, text, place, named):
    assert_names(refusal(text.encode()), f"devlet.yaml:{place}", named)
