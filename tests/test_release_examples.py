"""The examples of the last release's manual run on this checkout. They are read from git, so no edit here alters them.

Two kinds are left out. docs/testing.md is about working on devlet, and the Helm values have an upgrade step in
CHANGELOG.md. Commands that need a node or a cluster are parsed and not run.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path
from string import Template

import pytest
import yaml
from click.testing import CliRunner

from devlet.cli.app import app
from devlet.config import load_config, load_driver
from devlet.sim import Request

RELEASE = "19d3dd8"
TEMPLATES = "src/devlet/cli/project"


def read_release():
    command = ["git", "-C", Path(__file__).parents[1], "archive", RELEASE, "README.md", "docs", "examples", TEMPLATES]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"this needs git, and a clone that has the commit {RELEASE}", allow_module_level=True)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read().decode() for member in tar if member.isfile()}


FILES = read_release()
# What the release's `devlet new radio` put in its templates.
WORDS = {"name": "radio", "driver": "radio.example.com", "module": "radio_driver", "Class": "RadioDriver"}
PROJECT = {
    Path(path).stem: Template(text).substitute(WORDS, PREFIX="RADIO")
    for path, text in FILES.items()
    if path.startswith(TEMPLATES)
}
PAGES = {Path(path).name: text for path, text in FILES.items() if path.endswith(".md") and path != "docs/testing.md"}
PAGES["project"] = PROJECT["README.md"]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)
    return found if language == "diff" else [textwrap.dedent(block) for block in found]


def configs():
    found = {f"{page}-{number}": text for page in PAGES for number, text in enumerate(blocks(page, "yaml"))}
    found |= {path: text for path, text in FILES.items() if path.endswith(".yaml")}
    for name, text in found.items():
        if re.search("^(drivers:|resourceName:|- devicematch:)", text, re.MULTILINE):
            yield pytest.param(text, id=name)
        elif name.startswith("host.md"):  # a recipe shows only what goes under `resources`
            entry = "drivers:\n  - type: host\n    name: home.example.com\n    resources:\n"
            yield pytest.param(entry + textwrap.indent(text, " " * 6), id=name)


def command_lines():
    """Each distinct `devlet` command of the shell blocks, without the comment, pipe or redirection after it."""
    text = "\n".join(block for page in PAGES for block in blocks(page, "(?:sh|console)"))
    text += "".join(FILES[path] for path in FILES if path.startswith("examples/"))
    found = re.findall(r"(?:^|\$ |sudo |-- |#   |: )devlet ([a-z]+\b.*?)(?= +[#|>&]|$)", text, re.MULTILINE)
    return sorted(set(found))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with each file that the examples name. Commands get an empty host root."""
    files = {path: text for path, text in FILES.items() if path.startswith("examples/")}
    files |= {
        "dice.py": FILES["examples/dice.py"],
        "fuse.py": blocks("README.md", "python")[0],
        "fpga.py": blocks("drivers.md", "python")[0],
        "gpu.py": blocks("dra.md", "python")[0],
        "radio.py": blocks("config.md", "python")[0],
        "radio.yaml": next(text for text in blocks("config.md", "yaml") if "radio.py" in text),
        "radio_driver.py": PROJECT["driver.py"],
        "devlet.yaml": PROJECT["devlet.yaml"],
        "config.yaml": "devices: [{name: fuse, groups: [{count: 10, paths: [{path: /dev/fuse}]}]}]",
    }
    folder = tmp_path / "work"
    (folder / "examples").mkdir(parents=True)
    for path, text in files.items():
        (folder / path).write_text(text)
    (tmp_path / "empty/dev").mkdir(parents=True)
    monkeypatch.setenv("DEVLET_HOST_ROOT", str(tmp_path / "empty"))
    monkeypatch.chdir(folder)
    return folder


def devlet(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_tests(folder):
    """Run pytest there, and return its summary."""
    command = [sys.executable, "-m", "pytest", "-q", "-Werror", "-p", "devlet.testing.plugin"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    del env["DEVLET_HOST_ROOT"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def test_examples_are_all_found():
    """The release never changes, so another count means that the search for its examples has broken."""
    assert (len(list(configs())), len(command_lines())) == (30, 30)


@pytest.mark.parametrize("text", list(configs()))
def test_config_loads_and_can_be_deployed(folder, text):
    (folder / "example.yaml").write_text(text)
    printed = devlet("manifests", "--config", "example.yaml", "--image", "devlet")
    assert "DaemonSet" in [each["kind"] for each in yaml.safe_load_all(printed)]


@pytest.mark.parametrize("line", command_lines())
def test_command_line_is_accepted(folder, line):
    name, *arguments = shlex.split(line)
    if name in ("convert", "devices", "manifests", "new", "schema"):
        assert devlet(name, *arguments)
    else:
        assert app.get_command(None, name).make_context(name, arguments).args == []


@pytest.mark.parametrize("source", ["fuse.py:Fuse", "fpga.py:Fpga", "gpu.py:Gpu", "dice.py:Dice", "radio.yaml"])
async def test_driver_serves_a_pod_each_way(node, folder, source):
    for device in ("fuse", "urandom", "ttyUSB0"):
        node.machine.write(f"/dev/{device}", "")
    [entry] = load_config(folder / source) if source.endswith(".yaml") else [load_driver(f"{folder}/{source}")]
    await node.start_agent(entry)
    resource = next(iter(node.device_plugins.devices))

    pods = [await node.run_pod(limits={resource: 1}), await node.run_pod(claims=[node.claim(Request(entry.name))])]

    for pod in pods:
        assert pod.main.env or pod.main.device_nodes
        await node.delete_pod(pod)


@pytest.mark.cel
def test_test_kits_examples_pass(folder):
    for number, code in enumerate(blocks("test-kit.md", "python")):
        (folder / f"test_{number}.py").write_text(code)
    assert run_tests(folder).startswith("5 passed")


@pytest.mark.cel
def test_project_passes_its_tests_after_the_tutorials_edits(folder):
    driver = PROJECT["driver.py"]
    for diff in blocks("tutorial.md", "diff"):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != other) for other in "+-")
        assert old in driver
        driver = driver.replace(old, new)
    (folder / "radio_driver.py").write_text(driver)
    (folder / "pyproject.toml").write_text(PROJECT["pyproject.toml"])
    (folder / "tests").mkdir()
    (folder / "tests/test_driver.py").write_text(PROJECT["test_driver.py"] + blocks("tutorial.md", "python")[0])

    command, _, shown = blocks("tutorial.md", "console")[0].removeprefix("$ devlet ").partition("\n")
    assert devlet(*command.split()).strip() == shown.strip()
    assert run_tests(folder).startswith("5 passed")
