from dataclasses import replace

import pytest

from devlet import Counter
from devlet.config.source import Source
from devlet.drivers.gpu.maker import Gpu
from devlet.drivers.gpu.rules import matches, place
from devlet.drivers.gpu.settings import GpuSettings, Rule
from devlet.model.errors import ConfigError

H100 = Gpu(id="a", vendor="nvidia", model="NVIDIA H100 [PCIe]", address="0000:1a:00.0", memory=80 << 30)
EXISTING = replace(H100, profile="1g.10gb+me")
ON_DEMAND = replace(EXISTING, consumes={Counter("a", "slice-0", 1): 1})


def load(tmp_path, settings):
    (file := tmp_path / "devlet.yaml").write_text(f"drivers:\n  - type: gpu\n    name: gpu.example.com\n    {settings}")
    return Source(config=file).load()[0].settings


@pytest.mark.parametrize(
    ("rule", "gpu", "expected"),
    [
        (Rule(), H100, True),
        (Rule(vendor="amd"), H100, False),
        (Rule(model="*h100*"), H100, True),
        (Rule(model="H100"), H100, False),
        (Rule(model=H100.model), H100, True),
        (Rule(min_memory="80Gi", max_memory="80Gi"), H100, True),
        (Rule(min_memory="81Gi"), H100, False),
        (Rule(max_memory="79Gi"), H100, False),
        (Rule(max_memory="79Gi"), replace(H100, memory=None), False),
        (Rule(address="00000000:1A:00.0"), H100, True),
        (Rule(address=("1b:00.0", "1a:00.0")), H100, True),
        (Rule(address="0001:1a:00.0"), H100, False),
        (Rule(profile="none"), H100, True),
        (Rule(profile="none"), EXISTING, False),
        (Rule(profile="1g.*"), H100, False),
        (Rule(profile="1g.*"), ON_DEMAND, True),
        (Rule(), EXISTING, True),
        (Rule(), ON_DEMAND, False),
        (Rule(), replace(H100, kind="npu"), False),
        (Rule(kind="npu"), H100, False),
    ],
)
def test_rule_matches_only_if_each_of_its_keys_does(rule, gpu, expected):
    assert matches(rule, gpu) is expected


def test_first_matching_rule_gives_the_resource_and_the_shares(tmp_path):
    settings = load(tmp_path, "resources: {z: [{vendor: amd}, {minMemory: 40Gi, shares: 2}], a: {shares: 4}}")
    assert place(settings, H100) == ("z", 2)
    assert place(settings, replace(H100, memory=1 << 30)) == ("a", 4)


def test_by_default_only_partitions_made_on_demand_get_a_resource_of_their_own():
    resources = [place(GpuSettings(), gpu).resource for gpu in (H100, EXISTING, ON_DEMAND)]
    assert resources == ["gpu", "gpu", "gpu-1g.10gb.me"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("resources: {a: {vendor: nvida}}", "nvidia"),
        ("resources: {a: {modle: x}}", "model"),
        ("resources: {a: {minMemory: 16}}", "minMemory"),
        ("resources: {a: {maxMemory: 16GB}}", "maxMemory"),
        ("resources: {a: {minMemory: 2Gi, maxMemory: 1Gi}}", "minMemory"),
        ("resources: {a: {address: card0}}", "address"),
        ("resources: {a: {shares: 0}}", "shares"),
        ("resources: {a/b: {}}", "a/b"),
        ("resources: {}", "resources"),
        ("nvidia: {driverRoot: run/nvidia}", "driverRoot"),
    ],
)
def test_bad_setting_is_refused_with_its_line(tmp_path, settings, named):
    with pytest.raises(ConfigError, match=f"devlet.yaml:4: .*{named}"):
        load(tmp_path, settings)
