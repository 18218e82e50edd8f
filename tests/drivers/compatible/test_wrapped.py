"""Finding another plugin's config in manifests and in a chart's values."""

import json

import pytest
import yaml

from devlet.config.source import Source
from tests.config.conftest import assert_names
from tests.drivers.compatible.samples import SMARTER

FUSE = "{name: fuse, groups: [{count: 2, paths: [{path: /dev/fuse}]}]}"
CONFIG = f"devices:\n  - {FUSE}\n"
DOMAIN = {"name": "DOMAIN", "value": "a.io"}
IMAGE = {"image": {"repository": "example.com/plugin"}}


def workload(kind="DaemonSet", **container):
    pod = {"spec": {"containers": [{"name": "main", "image": "example.com/plugin", **container}]}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "a"}, "spec": {"template": pod}}


def config_map(text=CONFIG, **metadata):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"old.yaml": text, "a.sh": "{ [a"}}


def stream(*documents):
    return yaml.safe_dump_all(documents, sort_keys=False, width=200)


VALUES = {**IMAGE, "env": {"DOMAIN": "a.io"}, "config": {"enabled": True, "data": CONFIG}}
WRAPPED = {
    "arguments": stream(workload(args=["--domain=a.io", "--log-level", "warn", "--device", FUSE])),
    "command": stream(workload(command=["/plugin", f"--device={FUSE}"], env=[DOMAIN])),
    "flag over variable": stream(
        workload(args=["--domain", "a.io", "--device", FUSE], env=[DOMAIN | {"value": "b.io"}])
    ),
    "variable in a flag": stream(workload(args=["--domain=$(D)", "--device", FUSE], env=[DOMAIN | {"name": "D"}])),
    "configmap": stream(config_map(f"domain: a.io\n{CONFIG}")),
    "json in a configmap": stream(config_map(json.dumps({"domain": "a.io", **yaml.safe_load(CONFIG)}))),
    "both": stream(workload(args=["--config", "/c/old.yaml"], env=[DOMAIN]), config_map()),
    "beside an application": stream(
        workload("Deployment", args=["--device", "cuda", "--domain=b.io"]), config_map(), workload(env=[DOMAIN])
    ),
    "from kubectl": json.dumps(
        {
            "apiVersion": "v1",
            "kind": "List",
            "items": [config_map(annotations={"applied": json.dumps(config_map())}), workload(env=[DOMAIN])],
        }
    ),
    "values": stream(VALUES),
    "values with a domain key": stream({"deviceDomain": "a.io", "config": yaml.safe_load(CONFIG)}),
    "values that are the config": stream({**IMAGE, "env": [DOMAIN], **yaml.safe_load(CONFIG)}),
    "values with the file off": stream(
        {**VALUES, "args": ["--device", FUSE], "config": {"enabled": False, "a": CONFIG}}
    ),
    "flux": stream({"apiVersion": "a/v2", "kind": "HelmRelease", "spec": {"values": VALUES}}),
    "argo": stream({"apiVersion": "a/v1", "kind": "Application", "spec": {"helm": {"values": stream(VALUES)}}}),
}


@pytest.mark.parametrize("form", WRAPPED)
def test_wrapped_config_means_the_same_as_the_plain_one(load, form):
    [plain], [entry] = load(f"domain: a.io\n{CONFIG}"), load(WRAPPED[form].encode())
    assert (entry.name, entry.settings, entry.warnings) == ("fuse.a.io", plain.settings, ())


@pytest.mark.parametrize("text", [SMARTER, "resourceName: a.io/toy\nnumberDevicesOnNode: 3\n"])
def test_other_plugins_are_found_too(load, text):
    forms = [stream(config_map(text), workload(args=["-config=/c"])), stream({"config": yaml.safe_load(text)})]
    assert [load(form.encode())[0].settings for form in forms] == [load(text)[0].settings] * 2


TWO_DOMAINS = stream(config_map(), workload(env=[DOMAIN]), workload(env=[DOMAIN | {"value": "b.io"}]))


@pytest.mark.parametrize(
    ("content", "place", "named"),
    [
        (stream(workload(args=["--config", "/c/old.yaml"])), "13", ["/c/old.yaml", "ConfigMap"]),
        (stream(config_map(), config_map()), "1", ["more than one", "devlet.yaml:5"]),
        (TWO_DOMAINS, "33", ["'a.io'", "'b.io'", "--domain"]),
        (stream(workload(args=["--device", FUSE], env=[{"name": "DOMAIN", "valueFrom": {}}])), "15", ["--domain"]),
        (stream(workload(args=["--device", FUSE.replace("2", "$(N)")])), "13", ["$(N)"]),
        (stream(workload(args=["--device"])), "12, in --device:1", ["one device"]),
        (stream(config_map(CONFIG.replace("2", "two"))), "5, in old.yaml:2", ["count", "'two'"]),
        (stream(config_map("devices:\n\t- a")), "5, in old.yaml:2", ["tab"]),
        (stream(config_map("drivers: []")), "1", ["no other plugin's config"]),
        (stream(IMAGE), "1", ["default values"]),
    ],
    ids=lambda value: "" if "\n" in value else None,
)
def test_what_is_missing_or_ambiguous_is_named(refusal, content, place, named):
    assert_names(refusal(content.encode()), f"devlet.yaml:{place}", named)


def test_domain_on_the_command_line_settles_it(write):
    [entry] = Source(config=write("all.yaml", TWO_DOMAINS), flags={"--domain": ["c.io"]}).load()
    assert entry.domain == "c.io"
