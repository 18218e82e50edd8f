"""The projects that `devlet new` writes, and the commands in their READMEs."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from devlet.cli.new import new


def write(parent, name, language):
    with contextlib.chdir(parent):
        new.callback(name, language)
    return parent / name


def commands(project, heading):
    """The commands under that heading, one to a line."""
    section = (project / "README.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).replace("\\\n", "").splitlines()


def run(project, *lines):
    """Run the lines in one shell, which finds the tests' own devlet and pytest."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", "\n".join(lines)], cwd=project, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
