"""The manual says what the code does."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import devlet
from devlet.cli.app import app
from devlet.config import load_driver
from devlet.testing import Request

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
DRIVERS = [
    pytest.param(code, found[1], id=f"{page.stem}-{found[1]}")
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    if (found := re.search(r"class (\w+)\(devlet\.Driver", code)) and page.name != "config.md"
]


@pytest.mark.parametrize(("code", "name"), DRIVERS)
async def test_driver_serves_a_pod_each_way(node, tmp_path, code, name):
    node.path("/dev").mkdir(exist_ok=True)
    for device in ("fuse", "urandom"):
        node.path(f"/dev/{device}").touch()
    (tmp_path / "driver.py").write_text(code)
    entry = load_driver(f"{tmp_path}/driver.py:{name}")
    await node.start_agent(entry)
    resource = next(iter(node.device_plugins.devices))

    pods = [await node.run_pod(limits={resource: 1}), await node.run_pod(claims=[node.claim(Request(entry.name))])]

    for pod in pods:
        assert pod.main.env or pod.main.device_nodes
        await node.delete_pod(pod)


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs/drivers.md").read_text()))))
    for name in devlet.__all__:
        value = getattr(devlet, name)
        members = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        )
        assert {name, *(member for member in members if not member.startswith("_"))} - {"text"} <= words


def test_every_command_and_option_is_in_the_reference():
    manual = "".join(page.read_text() for page in PAGES)
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`devlet {name}" in manual
        for option in (option for parameter in command.params for option in parameter.opts if option.startswith("--")):
            assert f"`{option}" in manual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_tests_that_the_manual_names_exist():
    named = set(re.findall(r"`(test_\w+)`", "".join(page.read_text() for page in PAGES)))
    written = set(re.findall(r"def (test_\w+)", "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))))
    assert named
    assert named <= written


def test_every_commands_help_has_an_example():
    for name, command in typer.main.get_command(app).commands.items():
        assert f"Example: devlet {name}" in command.help


def test_shell_completes_commands():
    asking = {**os.environ, "_DEVLET_COMPLETE": "complete_bash", "COMP_WORDS": "devlet sta", "COMP_CWORD": "1"}
    assert subprocess.check_output([sys.executable, "-m", "devlet"], env=asking, text=True).split() == ["status"]
