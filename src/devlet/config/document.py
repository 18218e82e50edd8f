"""A YAML or JSON file as a tree that remembers its lines and leaves the type of each scalar open.

The tree is built from the parser's events, so that a file is refused as soon as it passes a limit.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from devlet.model.errors import ConfigError
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath, Written, read_scalar

# A ConfigMap holds no more.
BYTES_LIMIT = 1024 * 1024
DEPTH_LIMIT = 32
# Aliases count as all that they stand for.
VALUES_LIMIT = 50_000

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge")}
_UNPRINTABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_TOO_DEEP = f"values are nested more than {DEPTH_LIMIT} deep; flatten them"
_NO_BREAK_SPACE = "this line has a no-break space, as web pages do; use plain spaces"
_ESCAPED_PAIR = re.compile(r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..")


class _Mapping(dict[str, Any]):
    lines: dict[Any, int]


class _List(list[Any]):
    lines: dict[Any, int]


class _Mistake(Exception):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(text)
        self.line = line


@dataclass(frozen=True)
class Document:
    file: Path
    root: Any
    first_line: int

    def place(self, path: KeyPath = ()) -> str:
        """FILE:LINE of the value at `path`, or of the nearest one around it."""
        line, value = self.first_line, self.root
        for step in path:
            if step not in getattr(value, "lines", ()):
                break
            line, value = value.lines[step], value[step]
        return f"{self.file}:{line}"

    def error(self, problem: Invalid, under: KeyPath = ()) -> ConfigError:
        return ConfigError(printable(f"{self.place((*under, *problem.path))}: {problem}"))


def read_document(file: Path) -> Document:
    try:
        with open(file, "rb") as stream:
            content = stream.read(BYTES_LIMIT + 1)
    except OSError as error:
        raise ConfigError(printable(f"{file}: {error.strerror}; give the path of a readable config file")) from None
    return parse_document(file, content)


def parse_document(file: Path, content: bytes) -> Document:
    """`file` only names the place in messages."""
    try:
        return Document(file, *_parse(text_of(content)))
    except _Mistake as mistake:
        raise ConfigError(printable(f"{file}:{mistake.line}: {mistake}")) from None


def text_of(content: bytes) -> str:
    if len(content) > BYTES_LIMIT:
        raise _Mistake(1, "the file is over 1 MiB; check that it is the config file, or shorten it")
    encoding = json.detect_encoding(content)
    try:
        text = re.sub("\r\n?", "\n", content.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise _Mistake(line, f"this is not {error.encoding.upper()} text; save the file as UTF-8") from None
    if found := _UNPRINTABLE.search(text):
        raise _Mistake(text.count("\n", 0, found.start()) + 1, f"control character {found[0]!r}; remove it")
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    # The two things in JSON that a YAML parser may not take.
    return _ESCAPED_PAIR.sub(lambda m: m[0] if len(m[0]) == 2 else json.loads(f'"{m[0]}"'), text.replace("\t", " "))


def _parse(text: str) -> tuple[Any, int]:
    found = None
    events = yaml.parse(text, _PARSER)
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                if isinstance(event, yaml.ScalarEvent) and not event.value:
                    continue  # what a stray '---' makes
                if found:
                    raise _Mistake(_line(event), "a second YAML document starts here; join them, without '---'")
                found = _Builder(events).value(event, 1), _line(event)
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, text.split("\n")) from None
    if not found:
        raise _Mistake(1, "the file is empty; list the drivers to run under 'drivers:'")
    return found


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> _Mistake:
    mark, opened = error.problem_mark, error.context_mark
    # For something left open, the parser's own mark is wherever it gave up.
    if opened and (not mark or re.search("quoted scalar|simple key|flow", error.context or "")):
        mark = opened
    index = min(mark.line if mark else 0, len(lines) - 1)
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may meet its own limit first
        return _Mistake(index + 1, _TOO_DEEP)
    for suspect in (index, error.problem_mark.line if error.problem_mark else index):
        if suspect < len(lines) and re.match(r"[ -]*\t", lines[suspect]):
            return _Mistake(suspect + 1, "a tab indents this line, which YAML forbids; use spaces")
    for suspect in (index, index - 1) if index else (index,):
        if re.search(r"^[ -]*\xa0|:\xa0", lines[suspect]):
            return _Mistake(suspect + 1, _NO_BREAK_SPACE)
    if lines[index].startswith("```"):
        return _Mistake(index + 1, "this is a Markdown fence, not YAML; remove the lines that start with ```")
    fix = "check the indentation, quotes and brackets here"
    if re.search(r"[:-] +(\{\w+\}|[*@`%])", lines[index]):
        fix = "put a value that starts with a symbol in quotes"
    return _Mistake(index + 1, f"this is not valid YAML ({error.problem}); {fix}")


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = 0
        self._deepest = 0

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                fix = f"define &{event.anchor:.60} above it and outside it, or put the value in quotes"
                raise _Mistake(_line(event), f"*{event.anchor:.60} refers to nothing; {fix}")
            value, count, height = self._anchors[event.anchor]
            self._spend(event, count, depth + height)
            return value
        if event.tag not in (None, "!", *_CORE_TAGS):
            raise _Mistake(_line(event), f"the tag {event.tag!r:.60} means nothing here; remove it, or use quotes")
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._spend(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag in ("!", "tag:yaml.org,2002:str") if event.tag else event.style
            value = Written(event.value, event.value, quoted=True) if is_text else read_scalar(event.value)
        else:
            value = self._mapping(depth) if isinstance(event, yaml.MappingStartEvent) else self._list(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - count, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _spend(self, event: Any, count: int, depth: int) -> None:
        self._count += count
        self._deepest = max(self._deepest, depth)
        if depth > DEPTH_LIMIT:
            raise _Mistake(_line(event), _TOO_DEEP)
        if self._count > VALUES_LIMIT:
            raise _Mistake(_line(event), f"there are over {VALUES_LIMIT} values, with aliases expanded; use fewer")

    def _list(self, depth: int) -> _List:
        items = _List()
        items.lines = {}
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines[len(items)] = _line(event)
            items.append(self.value(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> _Mapping:
        entries = _Mapping()
        entries.lines = {}
        written: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, line = self.value(event, depth + 1), _line(event)
            if not isinstance(key, Written):
                raise _Mistake(line, "a list or mapping is used as a key; put text with brackets in quotes")
            if "\xa0" in key.text and not getattr(event, "style", None):
                raise _Mistake(line, _NO_BREAK_SPACE)
            if key.text in written:
                raise _Mistake(line, f"the key {key.text!r:.80} is already on line {written[key.text]}; keep one")
            written[key.text] = line
            value = self.value(next(self._events), depth + 1)
            if key.text != "<<" or getattr(event, "style", None):
                entries[key.text], entries.lines[key.text] = value, line
                continue
            for source in value if isinstance(value, _List) else [value]:
                if not isinstance(source, _Mapping):
                    raise _Mistake(line, "'<<' merges mappings only; give it an alias of one, or a list of them")
                for name in (name for name in source if name not in entries):
                    entries[name], entries.lines[name] = source[name], source.lines[name]
        return entries
