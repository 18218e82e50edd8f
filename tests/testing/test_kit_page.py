"""docs/test-kit.md names everything that the kit exports, and its examples pass."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import devlet.testing
from devlet.testing import clients

ROOT = Path(__file__).parent.parent.parent
PAGE = (ROOT / "docs/test-kit.md").read_text()


def public_members(value):
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: vars(value).get(name) for name in [*fields, *vars(value)] if not name.startswith("_")}


def test_every_export_member_and_argument_is_on_the_page_and_shows_no_wire_type():
    words = set(re.findall(r"\w+", " ".join(re.findall("`([^`\n]+)`", PAGE))))
    for value in (getattr(module, name) for module in (devlet.testing, clients) for name in module.__all__):
        members = public_members(value)
        functions = [getattr(member, "fget", member) for member in members.values() if member]
        functions += [value.__init__] * (value in (devlet.testing.SimulatedNode, clients.KubeletClients))
        signatures = [inspect.signature(function) for function in functions if callable(function)]
        arguments = {name for signature in signatures for name in signature.parameters} - {"self"}
        assert {value.__name__, *members, *arguments} <= words
        assert not re.search("_pb2|grpc", f"{signatures} {inspect.get_annotations(value)}")


@pytest.mark.cel
def test_examples_pass(tmp_path):
    (tmp_path / "dice.py").write_text((ROOT / "examples/dice.py").read_text())
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)):
        (tmp_path / f"test_{number}.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "-q", "-Werror", "-p", "devlet.testing.plugin"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert said.splitlines()[-1].startswith(f"{PAGE.count('def test_')} passed in"), said
