"""What all subcommands share: help, exit statuses, shell completion, and loading only what is asked for."""

import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from devlet.cli.app import app

NAMES = app.list_commands(None)


def help_of(*words, width):
    return CliRunner().invoke(app, [*words, "--help"], terminal_width=width, max_content_width=width).stdout


@pytest.mark.parametrize("words", [[], *([name] for name in NAMES)], ids=str)
def test_help_fits_80_columns_with_every_word_whole(words):
    narrow = help_of(*words, width=78)
    assert narrow.split() == help_of(*words, width=10_000).split()
    assert max(map(len, narrow.splitlines())) <= 80
    assert narrow.isascii()
    assert not re.search(r"<\w+>|\.\.\.$", narrow.partition("\n\n")[2], re.MULTILINE)


def test_help_of_run_has_the_flags_of_other_plugins():
    shown = subprocess.check_output([sys.executable, "-m", "devlet", "run", "--help"], text=True)
    assert {"--device", "--domain", "--plugin-directory"} <= set(shown.split())


def test_unknown_command_is_bad_usage():
    result = CliRunner().invoke(app, ["stauts"])
    assert (result.exit_code, "stauts" in result.stderr) == (2, True)


def test_version():
    assert re.fullmatch(r"devlet \d\S+\n", CliRunner().invoke(app, ["--version"]).stdout)


def test_interrupt_exits_with_130(monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr(app.get_command(None, "schema"), "callback", interrupt)
    assert CliRunner().invoke(app, ["schema"]).exit_code == 130


def test_installed_completion_completes_commands_in_bash(tmp_path):
    env = {"HOME": str(tmp_path), "SHELL": "/bin/bash"}
    (tmp_path / ".bashrc").write_text("# mine")
    for _ in range(2):
        assert CliRunner().invoke(app, ["--install-completion"], env=env).exit_code == 0
    assert len((tmp_path / ".bashrc").read_text().splitlines()) == 2

    (program := tmp_path / "devlet").write_text(f'#!/bin/sh\nexec {sys.executable} -m devlet "$@"\n')
    program.chmod(0o755)
    script = f". ~/.bashrc; COMP_WORDS=(devlet sta) COMP_CWORD=1; _devlet_completion {program}; echo ${{COMPREPLY[@]}}"
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | env, text=True) == "status\n"


def test_completion_for_an_unknown_shell_is_bad_usage(tmp_path):
    result = CliRunner().invoke(app, ["--install-completion"], env={"HOME": str(tmp_path), "SHELL": "/bin/tcsh"})
    assert (result.exit_code, "tcsh" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def modules_of_an_agent(tmp_path, config):
    """The agent loads its config, and then stops for lack of the credentials that DRA needs."""
    (tmp_path / "config.yaml").write_text(config)
    code = "import atexit, sys, devlet.cli; atexit.register(lambda: print(*sys.modules)); devlet.cli.main()"
    flags = ["--node-name=a", "--api=dra", f"--config={tmp_path}/config.yaml", f"--host-root={tmp_path}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "DEVLET_"))}
    done = subprocess.run([sys.executable, "-c", code, "run", *flags], capture_output=True, text=True, env=env)
    assert (done.returncode, "credentials" in done.stderr) == (2, True), done.stderr
    return set(done.stdout.split())


def test_agent_loads_no_other_command_and_no_other_driver(tmp_path):
    loaded = modules_of_an_agent(tmp_path, "drivers: [{type: mock, name: a.example.com, resources: {a: {count: 1}}}]")
    assert {name.split(".")[2] for name in loaded if name.startswith("devlet.cli.")} == {"app", "flags", "run"}
    assert {name.split(".")[2] for name in loaded if name.startswith("devlet.drivers.")} == {"mock"}
    assert not loaded & {"rich", "re2", "devlet.deploy", "devlet.doctor", "devlet.checker", "devlet.sim"}


async def test_text_that_the_terminal_cannot_show_is_escaped(devlet, tmp_path):
    config = "drivers: [{type: host, name: a.io, resources: {x: {path: /dev/null, env: {A: é}}}}]"
    (tmp_path / "c.yaml").write_bytes(config.encode())
    result = await devlet("devices", "--config", tmp_path / "c.yaml", env={"PYTHONIOENCODING": "ascii"})
    assert (result.status, "A=\\xe9" in result.out) == (0, True), result.err
