"""`devlet new`: writes a new driver project from the templates in the folder `project`.

The project has a driver, its tests, a config and a Containerfile. In any language but Python, the driver is a program
for `type: exec`. The command never changes a folder that exists, and it removes
the new folder if it cannot finish.
"""

import re
import shutil
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from string import Template
from typing import NamedTuple

import click

from devlet.drivers import BUILT_IN
from devlet.model.errors import ConfigError, Failure
from devlet.model.names import LABEL_LIMIT

DOMAIN = "example.com"
NAME_LIMIT = LABEL_LIMIT - len(f".{DOMAIN}")


class Language(NamedTuple):
    """Each text is a template."""

    files: Mapping[str, str]
    """For each template, named without its ".in", the path of the file that it becomes."""
    first_steps: str
    command: str = ""
    """The `command` of a `type: exec` entry."""


LANGUAGES = {
    "python": Language(
        {
            "driver.py": "$module.py",
            "test_driver.py": "tests/test_driver.py",
            "devlet.yaml": "devlet.yaml",
            "pyproject.toml": "pyproject.toml",
            "Containerfile": "Containerfile",
            "README.md": "README.md",
        },
        "pytest &&",
    ),
    "shell": Language(
        {
            "shell/driver.sh": "$name.sh",
            "shell/test_driver.py": "tests/test_driver.py",
            "exec.yaml": "devlet.yaml",
            "shell/Containerfile": "Containerfile",
            "shell/README.md": "README.md",
        },
        "pytest &&",
        "[sh, ./$name.sh] # the script is beside this file, and travels with it to the agent's pod",
    ),
    "go": Language(
        {
            "go/main.go": "main.go",
            "go/main_test.go": "main_test.go",
            "go/go.mod": "go.mod",
            "exec.yaml": "devlet.yaml",
            "go/Containerfile": "Containerfile",
            "go/README.md": "README.md",
        },
        'go test ./... && go build -o bin/ . && PATH="$$PWD/bin:$$PATH"',
        "[$name-driver] # found on PATH, where the Containerfile puts it",
    ),
}


def _check_name(name: str) -> None:
    if len(name) > NAME_LIMIT or not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise ConfigError(
            f"{name!r:.80} cannot name a driver; use up to {NAME_LIMIT} lower-case letters, digits and single '-' "
            "between them, starting with a letter, such as 'usb-radio'. The project's folder is made in the current one"
        )
    if name in BUILT_IN:
        raise ConfigError(f"'type: {name}' is a built-in driver; choose another name, such as 'my-{name}'")


def _template_values(name: str) -> dict[str, str]:
    """Return the values of the templates' variables.

    The module and the class end in "driver". Without that, the name `json` would hide a standard module, and the
    name `none` would give the class `None`.
    """
    parts = name.split("-")
    return {
        "name": name,
        "driver": f"{name}.{DOMAIN}",
        "module": "_".join([*parts, "driver"]),
        "Class": "".join(part.capitalize() for part in [*parts, "driver"]),
        "PREFIX": "_".join(parts).upper(),
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir()
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@click.command()
@click.argument("name")
@click.option("--language", type=click.Choice(list(LANGUAGES)), default="python", help="The driver's language.")
def new(name: str, language: str = "python") -> None:
    """Write a driver project, with tests, in a new folder.

    NAME is the name of both the folder and the driver.

    Example: devlet new radio
    """
    _check_name(name)
    values, templates = _template_values(name), resources.files("devlet.cli") / "project"
    chosen = LANGUAGES[language]
    values["command"] = Template(chosen.command).substitute(values)
    rendered = {
        Template(path).substitute(values): Template((templates / f"{source}.in").read_text("utf-8")).substitute(values)
        for source, path in chosen.files.items()
    }
    try:
        _write(Path(name), rendered)
    except FileExistsError:
        raise ConfigError(f"./{name} exists already, and was left as it is; move it, or choose another name") from None
    except OSError as error:
        raise Failure(
            f"cannot write ./{name} ({error.strerror}); correct that, or run this in another folder"
        ) from None
    print(*(f"wrote {name}/{path}" for path in rendered), sep="\n")
    print(f"next: cd {name} && {Template(chosen.first_steps).substitute(values)} devlet check --config devlet.yaml")
