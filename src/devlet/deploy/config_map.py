"""The data of the agent's ConfigMap: the config file, each FILE.py:Class that it names, and each script beside it.

This is how a small driver runs without an image of its own. A ConfigMap is mounted as one flat folder, so a path that
has a folder in it is rewritten without that folder. The rest of the config's text stays exactly as it was written.
"""

import ast
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from devlet.config.document import read_document, text_of
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.model.errors import ConfigError, Failure
from devlet.model.extensions import NamesFiles
from devlet.model.names import printable
from devlet.platform import yaml_json

CONFIG_KEY = "devlet.yaml"
_MAX_BYTES = 2**20  # The API server refuses a larger ConfigMap.
_VALID_KEY = re.compile(r"(?!\.\.)[-._a-zA-Z0-9]{1,253}")
_PRIVATE_KEY = re.compile(r"^[ \t]*-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----\r?$", re.MULTILINE)
_USE_AN_IMAGE = "install the driver in the image, and name it as module:Class or by its absolute path there"


def scripts_of(entry: Entry) -> Sequence[str]:
    """The files that the entry's settings name, relative to the config's folder."""
    try:
        return entry.driver.files_of(entry.settings) if issubclass(entry.driver, NamesFiles) else ()
    except Failure as error:
        raise ConfigError(printable(f"{entry.place}: {error}")) from None


def config_map_data(source: Source, entries: Sequence[Entry]) -> dict[str, str]:
    """The text of each file, by its name. `entries` are what `source` has loaded."""
    if source.config:
        text, folder = text_of(source.config.read_bytes()), source.config.parent
        root = read_document(source.config).root
        # The config of another device plugin, which devlet also reads, has no `drivers` list.
        references = [entry["type"].text for entry in root.get("drivers", ())] if isinstance(root, dict) else []
    else:
        text, folder = f"drivers:\n  - type: {yaml_json.encode(source.driver).decode()}\n", Path()
        references = [str(source.driver)]
    paths: dict[str, Path] = {}
    new_references = {}
    for reference in references:
        file, _, name = reference.rpartition(":")
        if file.endswith(".py"):
            _add_with_imports(Path(os.path.abspath(folder / file)), paths)
            if Path(file).parent != Path():
                new_references[reference] = f"{Path(file).name}:{name}"
    for entry in entries:
        for script in scripts_of(entry):
            # The kernel follows a link before it applies "..", so that part is not just cut from the text.
            named = folder / script
            path = Path(os.path.realpath(named.parent), named.name)
            if not path.is_file():
                fix = "correct the path, which starts from the config's folder"
                raise ConfigError(printable(f"{entry.place}: {path} is not a file; {fix}, or {_USE_AN_IMAGE}"))
            if _PRIVATE_KEY.search(_read(path)):
                why = "it has a private key, which the ConfigMap and the agent's pods would show"
                raise ConfigError(printable(f"{path}: {why}; keep it on the nodes, and mount it with pod.mounts"))
            _add(path, paths)
            if script != f"./{path.name}":
                new_references[script] = f"./{path.name}"
    files = {CONFIG_KEY: _replace_values(text, new_references), **{key: _read(paths[key]) for key in sorted(paths)}}
    if sum(len(content.encode()) for content in files.values()) > _MAX_BYTES:
        raise ConfigError(f"the config and its driver files are over the 1 MiB that a ConfigMap holds; {_USE_AN_IMAGE}")
    return files


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        if b"\0" in content:
            raise ConfigError(printable(f"{file}: only a text file can travel with the config; {_USE_AN_IMAGE}"))
        if len(content) > _MAX_BYTES:
            raise ConfigError(printable(f"{file}: this is over the 1 MiB that a ConfigMap holds; {_USE_AN_IMAGE}"))
        return content.decode()
    except OSError as error:
        raise ConfigError(printable(f"{file}: {error.strerror}; make the file readable")) from None
    except UnicodeDecodeError:
        raise ConfigError(printable(f"{file}: this is not UTF-8 text; save the file as UTF-8")) from None


def _add(file: Path, paths: dict[str, Path]) -> None:
    if not _VALID_KEY.fullmatch(file.name):
        fix = "rename it with letters, digits, '-', '_' and '.' only"
        raise ConfigError(printable(f"{file}: a ConfigMap cannot hold a file of this name; {fix}"))
    if file.name == CONFIG_KEY:
        raise ConfigError(printable(f"{file}: in the pod, the config has this name; rename the file"))
    if paths.setdefault(file.name, file) != file:
        raise ConfigError(printable(f"{file} and {paths[file.name]} would be one file in the pod; rename one"))


def _add_with_imports(file: Path, paths: dict[str, Path]) -> None:
    is_new = file.name not in paths
    _add(file, paths)
    for sibling in _imported_siblings(file) if is_new else ():
        _add_with_imports(sibling, paths)


def _imported_siblings(file: Path) -> Iterator[Path]:
    """The modules in the same folder that `file` imports, including imports inside functions."""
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
        # Python decides what the name means: an installed module wins over a sibling file, here as in the pod.
        if not (spec := importlib.util.find_spec(name)):
            continue
        if str(file.parent / name) in (spec.submodule_search_locations or ()):
            raise ConfigError(
                printable(f"{file} imports the folder {name}, and a ConfigMap cannot hold a folder; {_USE_AN_IMAGE}")
            )
        if spec.origin == str(sibling := file.parent / f"{name}.py"):
            yield sibling


def _replace_values(text: str, values: Mapping[str, str]) -> str:
    """Replaces each YAML scalar that is a key of `values`, and keeps the comments and layout of `text`."""
    if not values:
        return text
    # The config was loaded by PyYAML's C parser, which accepts a tab between values. This parser does not, so it gets
    # spaces instead, which leaves every position the same.
    for event in reversed(list(yaml.parse(text.replace("\t", " "), yaml.SafeLoader))):
        if isinstance(event, yaml.ScalarEvent) and event.value in values and event.start_mark and event.end_mark:
            start = event.start_mark.index
            end = start + len(text[start : event.end_mark.index].rstrip())
            anchor = f"&{event.anchor} " if event.anchor else ""
            text = text[:start] + anchor + yaml_json.encode(values[event.value]).decode() + text[end:]
    return text
