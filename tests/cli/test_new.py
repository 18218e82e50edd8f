import subprocess
import sys
import tomllib

import pytest
import yaml

from devlet.cli.new import new
from devlet.config import load_config, load_driver
from devlet.model.errors import ConfigError, Failure
from tests import tutorial


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*argv, cwd):
    done = subprocess.run([sys.executable, "-m", *argv], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.cel
def test_tutorials_edits_apply_and_its_commands_print_what_it_shows(tmp_path):
    run("devlet", "new", "radio", cwd=tmp_path)
    project = tmp_path / "radio"
    written = [str(path.relative_to(project)) for path in project.rglob("*") if path.is_file()]
    assert [path for path in written if f"| `{path}` |" not in tutorial.PAGE] == []

    tutorial.edit(project)

    [console] = tutorial.blocks("console")
    command, _, shown = console.removeprefix("$ ").partition("\n")
    assert run(*command.split(), cwd=project).strip() == shown.strip()
    assert "5 passed" in run("pytest", "-p", "devlet.testing.plugin", cwd=project)


@pytest.mark.parametrize("name", ["json", "none", "no", "params", "usb-3-radio", "x" * 51])
def test_awkward_name_gives_a_driver_that_loads_and_needs_nothing_from_an_index(tmp_path, name):
    new.callback(name)

    folder = tmp_path / name
    [entry] = yaml.safe_load((folder / "devlet.yaml").read_text())["drivers"]
    assert load_driver(f"{folder}/{entry['type']}").name == f"{name}.example.com"
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["devlet.drivers"] == {name: entry["type"].replace(".py:", ":")}
    assert project["dependencies"] == []
    compile((folder / "tests/test_driver.py").read_text(), "test_driver.py", "exec")


@pytest.mark.parametrize(
    "name", ["", ".", "../up", "/tmp", "Radio", "my_radio", "3d", "a--b", "a-", "a\n", "rädio", "x" * 52, "mock"]
)
def test_bad_name_is_refused_with_a_good_one(tmp_path, name):
    with pytest.raises(ConfigError, match="such as '"):
        new.callback(name)
    assert list(tmp_path.iterdir()) == []


async def test_whatever_has_the_name_is_left_alone(tmp_path, devlet):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/README.md").write_text("mine")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("nowhere")

    refused = await devlet("new", "folder")
    for name in ("file", "link"):
        with pytest.raises(ConfigError, match="exists already"):
            new.callback(name)

    assert (refused.status, refused.out) == (2, "")
    assert refused.err.startswith("devlet: ./folder exists already")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["README.md", "file", "folder", "link"]
    assert (tmp_path / "folder/README.md").read_text() == (tmp_path / "file").read_text() == "mine"


def test_full_disk_leaves_no_half_project(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", full)

    with pytest.raises(Failure, match="No space left"):
        new.callback("radio")
    assert list(tmp_path.iterdir()) == []


def test_shell_driver_has_20_lines_and_passes_its_own_tests(tmp_path):
    run("devlet", "new", "--language=shell", "usb-radio", cwd=tmp_path)

    assert len((tmp_path / "usb-radio/usb-radio.sh").read_text().splitlines()) <= 20
    assert "3 passed" in run("pytest", "-p", "devlet.testing.plugin", cwd=tmp_path / "usb-radio")


@pytest.mark.parametrize(("language", "command"), [("shell", ("sh", "./{}.sh")), ("go", ("{}-driver",))])
@pytest.mark.parametrize("name", ["no", "x" * 51])
def test_awkward_name_gives_an_exec_entry_that_loads(tmp_path, name, language, command):
    new.callback(name, language)

    [entry] = load_config(tmp_path / name / "devlet.yaml")
    assert entry.name == f"{name}.example.com"
    assert entry.settings.command == tuple(word.format(name) for word in command)
