"""`devlet run` reads its arguments without Typer if it can, and must then read them as Typer does."""

import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from devlet.cli import run, shortcut
from devlet.cli.app import app

TEXTS = ["/", "/a//b/../c/", "/no/such", "word", "dra", "DRA", "warn", "json", "a=b", "", "-x", " / "]


@pytest.fixture
def by_typer(monkeypatch):
    for option in shortcut.OPTIONS.values():
        for name in option.variables:
            monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(run, "start", (started := []).append)
    alone = typer.Typer()
    alone.command()(run.run)

    def read(argv, env):
        CliRunner().invoke(alone, argv, env=env)
        return started.pop() if started else None

    return read


def test_it_knows_the_same_flags_and_variables():
    _, *options = typer.main.get_command(app).commands["run"].params
    declared = {o.name: (o.opts, [o.envvar] if isinstance(o.envvar, str) else list(o.envvar or ())) for o in options}
    assert declared == {name: (option.flags, option.variables) for name, option in shortcut.OPTIONS.items()}


def test_it_agrees_with_typer_or_leaves_the_arguments_to_it(by_typer):
    for option in shortcut.OPTIONS.values():
        cases = [([option.flags[-1], text], {}) for text in TEXTS]
        cases += [([], {name: text}) for name in option.variables for text in ("/", "dra", "json", "warn", "")]
        read = [(case, arguments) for case in cases if (arguments := shortcut.parse(*case))]
        assert read, option
        for case, arguments in read:
            assert arguments == by_typer(*case), case


@pytest.mark.parametrize(
    ("argv", "env"),
    [
        (["a.py:A", "--device", "{a: 1}", "--device={b: 2}", "--api=dra", "--api", "both"], {"DEVLET_API": "wrong"}),
        (["--listen=:1", "a.py:A"], {"DEVLET_NODE_NAME": "one", "NODE_NAME": "two", "DEVLET_LISTEN": ":2"}),
        ([], {"DEVLET_NODE_NAME": "", "NODE_NAME": "two"}),
    ],
)
def test_precedence_is_typers(by_typer, argv, env):
    assert shortcut.parse(argv, env) == by_typer(argv, env) is not None


@pytest.mark.parametrize("argv", [["--help"], ["--confg=x"], ["a", "b"], ["--api"], ["--api=x"], ["--", "a"]])
def test_help_and_mistakes_go_to_typer(argv):
    assert shortcut.parse(argv, {}) is None


def test_agent_does_not_load_typer():
    command = [sys.executable, "-X", "importtime", "-m", "devlet", "run", "--node-name=a", "no_such:Driver"]
    env = {name: value for name, value in os.environ.items() if name != "KUBECONFIG"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 2 and "devlet.agent.agent" in done.stderr
    assert "typer" not in done.stderr
