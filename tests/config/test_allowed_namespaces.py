import pytest

from devlet.model.namespaces import AllowedNamespaces
from tests.config.conftest import assert_names

CONFIG = """\
drivers:
  - type: mock
    name: a.example.com
    resources: {zigbee: {}, gpu: {partitions: {half: 2}}}
    allowedNamespaces:
      %s
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("zigbee: [home, team-*]", {"zigbee": ("home", "team-*")}),
        ("zigbee: home", {"zigbee": ("home",)}),
        ("zigbee: [007, no, 1e3, true]", {"zigbee": ("007", "no", "1e3", "true")}),
        ("zigbee: 0x10", {"zigbee": ("0x10",)}),
        ("gpu-half: []", {"gpu-half": ()}),
        ("'[f-h]p?*': ['ci-[!0-4]']", {"[f-h]p?*": ("ci-[!0-4]",)}),
    ],
)
def test_names_and_globs_are_read_as_written(load, line, expected):
    [entry] = load(CONFIG % line)
    assert entry.allowed_namespaces == AllowedNamespaces(expected)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("zigbe: [home]", ["'zigbe'", "'zigbee'"]),
        ("'tpu-*': [home]", ["'tpu-*'", "a.example.com"]),
        ("a.example.com/zigbee: [home]", ["domain", "'zigbee'"]),
        ("'^zig.+$': [home]", ["allowedNamespaces.^zig.+$", "glob"]),
        ("'[z-a]igbee': [home]", ["allowedNamespaces.[z-a]igbee", "glob"]),
        ("zigbee:", ["allowedNamespaces.zigbee", "empty"]),
        ("zigbee: {home: true}", ["allowedNamespaces.zigbee", "mapping"]),
        ("zigbee: home, garden", ["allowedNamespaces.zigbee", "'home, garden'"]),
        ("zigbee: [Home]", ["allowedNamespaces.zigbee", "'Home'"]),
        ("zigbee: ['']", ["allowedNamespaces.zigbee", "''"]),
        ("zigbee: ['a\") || true']", ["allowedNamespaces.zigbee", "|| true"]),
        ("zigbee: ['a[\"]']", ["'a[\"]'", "'[a-c0-9]'"]),
        ("zigbee: ['a[]']", ["'a[]'", "'[a-c0-9]'"]),
        ("- home", ["allowedNamespaces", "list"]),
    ],
)
def test_mistake_is_refused_at_its_line(refusal, line, named):
    assert_names(refusal(CONFIG % line), "devlet.yaml:5" if line == "- home" else "devlet.yaml:6", named)


def test_most_specific_key_decides_whatever_the_order():
    keys = {"*": ("*",), "vol-*": ("storage",), "vol-pay*": ("payroll", "audit"), "vol-pay": ("boss",)}
    for allowed in (AllowedNamespaces(keys), AllowedNamespaces(dict(reversed(keys.items())))):
        users = {
            resource: [name for name in ("storage", "payroll", "boss") if allowed.allows(resource, name)]
            for resource in ("fuse", "vol-1", "vol-pay1", "vol-pay")
        }
        assert users == {
            "fuse": ["storage", "payroll", "boss"],
            "vol-1": ["storage"],
            "vol-pay1": ["payroll"],
            "vol-pay": ["boss"],
        }
        assert [allowed.restricts(resource) for resource in ("fuse", "vol-1")] == [False, True]


def test_namespace_must_be_listed_by_every_key_that_ties():
    allowed = AllowedNamespaces({"a-*": ("one", "both"), "*-b": ("two", "both")})
    assert [name for name in ("one", "two", "both") if allowed.allows("a-b", name)] == ["both"]
