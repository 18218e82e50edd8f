"""The agent's pod has only the ConfigMap, so that must give what the command's flags and variables gave."""

import pytest
import yaml
from click.testing import CliRunner

from devlet.cli.app import app
from devlet.config import load_config
from devlet.config.source import Source
from tests.drivers.compatible.samples import GITOPS, SERIAL_DEVICES, SMARTER, USB
from tests.drivers.compatible.test_wrapped import WRAPPED, config_map, stream


@pytest.mark.parametrize(
    ("text", "flags", "env"),
    [
        (USB.replace("2838", "1e10"), {"--domain": ["squat.ai"]}, {}),
        (GITOPS, {}, {"DEVLET_DOMAIN": "squat.ai"}),
        (None, {"--device": SERIAL_DEVICES}, {"DOMAIN": "squat.ai"}),
        (WRAPPED["both"], {}, {}),
        (stream(config_map(SMARTER)), {}, {}),
        (stream(config_map("resourceName: a.io/toy\nenvPrefix: TOY")), {}, {}),
    ],
    ids=["flag", "variable", "no file", "manifests", "smarter", "simple"],
)
def test_pod_serves_what_the_command_was_given(tmp_path, monkeypatch, text, flags, env):
    arguments = [f"{flag}={value}" for flag, values in flags.items() for value in values]
    if file := text and tmp_path / "old.yaml":
        file.write_text(text)
        arguments.append(f"--config={file}")
    with monkeypatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        expected = Source(config=file, flags=flags).load()
        result = CliRunner().invoke(app, ["manifests", "--image=a", *arguments], catch_exceptions=False)

    [data] = [each["data"] for each in yaml.safe_load_all(result.stdout) if each["kind"] == "ConfigMap"]
    (tmp_path / "pod.yaml").write_text(data["devlet.yaml"])
    served = load_config(tmp_path / "pod.yaml")
    assert [(e.name, e.domain, e.settings) for e in served] == [(e.name, e.domain, e.settings) for e in expected]


def test_values_beside_a_plugins_devices_do_not_reach_the_config_map(tmp_path):
    values = tmp_path / "values.yaml"
    values.write_text("devices: [{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}]\nlogin: {password: hunter2}\n")

    result = CliRunner().invoke(app, ["manifests", "--image=a", f"--config={values}"], catch_exceptions=False)

    assert "/dev/fuse" in result.stdout
    assert "hunter2" not in result.output
