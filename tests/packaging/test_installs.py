"""devlet as its users get it: in an empty environment, far from the checkout. These tests download its dependencies."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(600)


def run(*argv, cwd):
    # A git hook that runs the tests sets GIT_DIR and the like, which would point git at the real repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_", "DEVLET_"))}
    done = subprocess.run(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{argv} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def assert_demo_runs_after_installing(requirement, folder):
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=folder)
    assert Path(run(python, "-c", "import devlet; print(devlet.__file__)", cwd=folder)).is_relative_to(folder)
    assert "Done in" in run(folder / "venv/bin/devlet", "demo", cwd=folder)
    assert "Usage: kubectl devlet" in run(folder / "venv/bin/kubectl-devlet", "--help", cwd=folder)


def test_wheel_is_complete_and_runs_the_demo_and_a_new_project(tmp_path):
    # By way of the source archive, so that this is known to be complete too.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path)
    [wheel] = tmp_path.glob("devlet-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [licence] = [name for name in names if name.endswith(".dist-info/licenses/LICENSE")]
        assert b"Apache License" in archive.read(licence)
    assert "devlet/py.typed" in names
    assert {name.partition("/")[0] for name in names} == {"devlet", licence.partition("/")[0]}

    assert_demo_runs_after_installing(f"{wheel}[testing]", tmp_path)

    programs, project = tmp_path / "venv/bin", tmp_path / "radio"
    run(programs / "devlet", "new", "radio", cwd=tmp_path)
    assert "4 passed" in run(programs / "pytest", cwd=project)
    run(programs / "devlet", "check", "--config", "devlet.yaml", cwd=project)

    # As its Containerfile does: from these files alone, for a config that names the entry point.
    [copied] = re.findall(r"^COPY (.*) /source/$", (project / "Containerfile").read_text(), re.MULTILINE)
    (source := tmp_path / "source").mkdir()
    for name in copied.split():
        shutil.copy(project / name, source)
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", source, cwd=tmp_path)
    (tmp_path / "devlet.yaml").write_text("drivers: [{type: radio}]")
    assert "radio.example.com/device: 2" in run(programs / "devlet", "devices", "--config", "devlet.yaml", cwd=tmp_path)


@pytest.mark.skipif(not shutil.which("git") and os.environ.get("CI") != "true", reason="git is not installed")
def test_install_from_a_git_url_runs_the_demo(tmp_path):
    # A repository made from the files as they are now: the checkout may have changes, or be an unpacked archive.
    repository = tmp_path / "devlet.git"
    run("git", "init", "--bare", repository, cwd=tmp_path)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    git = ["git", f"--git-dir={repository}", f"--work-tree={CHECKOUT}", *settings]
    run(*git, "add", ".", cwd=CHECKOUT)
    run(*git, "commit", "--no-verify", "--message=Everything", cwd=CHECKOUT)

    assert_demo_runs_after_installing(f"git+{repository.as_uri()}", tmp_path)
