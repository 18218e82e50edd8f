import os
import sys
import textwrap

import pytest
import yaml
from click.testing import CliRunner

from devlet.cli.app import app


class Printed:
    def __init__(self, result):
        self.text, self.notes = result.stdout, result.stderr
        self.objects = list(yaml.safe_load_all(self.text))

    def all(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def one(self, kind):
        [found] = self.all(kind)
        return found

    @property
    def pod(self):
        return self.one("DaemonSet")["spec"]["template"]["spec"]

    @property
    def container(self):
        return self.pod["containers"][0]

    @property
    def env(self):
        return {each["name"]: each.get("value") for each in self.container["env"]}

    @property
    def mounts(self):
        """By host path."""
        paths = {each["name"]: each["hostPath"]["path"] for each in self.pod["volumes"] if "hostPath" in each}
        return {paths[each["name"]]: each for each in self.container["volumeMounts"] if each["name"] in paths}

    @property
    def rights(self):
        rules = [rule for role in self.all("ClusterRole") for rule in role["rules"]]
        return {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}


@pytest.fixture
def manifests(tmp_path, monkeypatch):
    """Runs the command in `tmp_path`, on a config's text or on a driver. A ConfigError is raised as it is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # loading a driver adds its folder
    for name in [name for name in os.environ if name.startswith("DEVLET_")]:
        monkeypatch.delenv(name)

    def run(*flags, config=None, image="example.com/devlet:1"):
        if config is not None:
            (tmp_path / "config.yaml").write_text(config)
            flags = ("--config=config.yaml", *flags)
        result = CliRunner().invoke(app, ["manifests", f"--image={image}", *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return Printed(result)

    return run


@pytest.fixture
def mock():
    return "drivers: [{type: mock, name: gpu.example.com, resources: {gpu: {count: 2}}}]\n"


@pytest.fixture
def driver(tmp_path):
    """Writes a driver whose `manifests` returns `asks`, and gives its reference."""

    def write(asks="super().manifests()", *, file="cards.py", head="", body=""):
        path = tmp_path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        source = f"""
            import devlet
            from devlet import Manifests, Mount
            {head}

            class Cards(devlet.Driver):
                name = "cards.example.com"
                {body}

                def discover(self):
                    yield devlet.Device("a", "card")

                def manifests(self):
                    return {asks}
        """
        path.write_text(textwrap.dedent(source).rstrip() + "\n")
        return f"{file}:Cards"

    return write
