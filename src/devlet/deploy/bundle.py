"""The files that travel in the ConfigMap: the config, and the drivers that it names as FILE.py:Class."""

import ast
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from devlet.config.document import read_document, text_of
from devlet.config.source import Source
from devlet.model.errors import ConfigError
from devlet.model.names import printable

CONFIG_KEY = "devlet.yaml"
_BYTES_LIMIT = 2**20  # the API server's
_KEY = re.compile(r"(?!\.\.)[-._a-zA-Z0-9]{1,253}")
_USE_AN_IMAGE = "install the driver in the image, and name it as module:Class"


def bundle(source: Source) -> dict[str, str]:
    """By ConfigMap key, for a `source` that has loaded. In the pod they all lie in one folder."""
    if source.config:
        text, folder = text_of(source.config.read_bytes()), source.config.parent
        references = _types(source.config)
    else:
        text, folder = f"drivers:\n  - type: {json.dumps(source.driver)}\n", Path()
        references = [str(source.driver)]
    paths: dict[str, Path] = {}
    moved = {}
    for reference in references:
        file, _, name = reference.rpartition(":")
        if file.endswith(".py"):
            _collect(Path(os.path.abspath(folder / file)), paths)
            if Path(file).parent != Path():
                moved[reference] = f"{Path(file).name}:{name}"
    files = {CONFIG_KEY: _replaced(text, moved), **{key: _read(paths[key]) for key in sorted(paths)}}
    if sum(len(content.encode()) for content in files.values()) > _BYTES_LIMIT:
        raise ConfigError(f"the config and its driver files are over the 1 MiB that a ConfigMap holds; {_USE_AN_IMAGE}")
    return files


def _types(config: Path) -> list[str]:
    root = read_document(config).root
    # Another plugin's config has no such list.
    return [entry["type"].text for entry in root.get("drivers", ())] if isinstance(root, dict) else []


def _read(file: Path) -> str:
    try:
        return file.read_bytes().decode()
    except UnicodeDecodeError:
        raise ConfigError(printable(f"{file}: this is not UTF-8 text; save the file as UTF-8")) from None


def _collect(file: Path, paths: dict[str, Path]) -> None:
    if not _KEY.fullmatch(file.name):
        fix = "rename it with letters, digits, '-', '_' and '.' only"
        raise ConfigError(printable(f"{file}: a ConfigMap cannot hold a file of this name; {fix}"))
    if file.name in paths:
        if paths[file.name] != file:
            raise ConfigError(printable(f"{file} and {paths[file.name]} would be one file in the pod; rename one"))
        return
    paths[file.name] = file
    for neighbour in _neighbours(file):
        _collect(neighbour, paths)


def _neighbours(file: Path) -> Iterator[Path]:
    """The files beside it that it imports, also inside functions."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise ConfigError(printable(f"{file}:{error.lineno}: syntax error: {error.msg}; correct this line")) from None
    modules: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.add(node.module)
    for name in sorted({module.partition(".")[0] for module in modules} - {"devlet", "__main__"}):
        # An installed module of the same name wins, here as in the pod.
        if not (spec := importlib.util.find_spec(name)):
            continue
        if str(file.parent / name) in (spec.submodule_search_locations or ()):
            raise ConfigError(printable(f"{file} imports the folder {name}, which cannot travel; {_USE_AN_IMAGE}"))
        if spec.origin == str(neighbour := file.parent / f"{name}.py"):
            yield neighbour


def _replaced(text: str, values: Mapping[str, str]) -> str:
    """`text` with some whole YAML values changed, and its comments and layout kept."""
    if not values:
        return text
    # The parser in C, unlike this one, takes a tab between values. A space leaves every position as it is.
    for event in reversed(list(yaml.parse(text.replace("\t", " "), yaml.SafeLoader))):
        if isinstance(event, yaml.ScalarEvent) and event.value in values and event.start_mark and event.end_mark:
            start = event.start_mark.index
            end = start + len(text[start : event.end_mark.index].rstrip())
            anchor = f"&{event.anchor} " if event.anchor else ""
            text = text[:start] + anchor + json.dumps(values[event.value]) + text[end:]
    return text
