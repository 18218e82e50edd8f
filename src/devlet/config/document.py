"""Parses a YAML or JSON config into a tree that remembers the line of each value.

`yaml.safe_load` would not do. It forgets lines, lets a duplicate key win silently, and turns the USB ID `0403` into
the number 259. Here each scalar stays a `Written`, which takes its type later from the key that it belongs to. The tree
is built from the parser's events, so a file is refused as soon as it passes a limit, before it can use much memory.

A file has one YAML document, unless all of its documents are Kubernetes objects. The root is then the list of them.
"""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from devlet.model.errors import ConfigError
from devlet.model.extensions import Document
from devlet.model.names import printable
from devlet.model.schema import Written, read_scalar

# A ConfigMap holds no more than this.
BYTES_LIMIT = 1024 * 1024
DEPTH_LIMIT = 32
# An alias counts as all the values that it stands for, because a few nested aliases can stand for billions.
VALUES_LIMIT = 50_000
# An alias also counts as all of its text, because whatever checks or prints a value does so once for each alias.
CHARACTERS_LIMIT = 2 * BYTES_LIMIT

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge")}
_TOO_DEEP = f"values are nested more than {DEPTH_LIMIT} deep; flatten them"
_NO_BREAK_SPACE = "this line has a no-break space, as text from a web page may; use plain spaces"
_SLASH_COMMENT = (
    "neither JSON nor YAML has comments that start with '//' or '/*'; remove this one, or start it with '#'"
)
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'


class Totals(msgspec.Struct):
    """How much has been parsed, with aliases expanded. Texts that share one of these share the limits."""

    values: int = 0
    characters: int = 0


class _Mapping(dict[str, Any]):
    lines: dict[Any, int]


class _List(list[Any]):
    lines: dict[Any, int]


class _Mistake(Exception):
    def __init__(self, line: int, text: str) -> None:
        super().__init__(text)
        self.line = line


def read_document(file: Path) -> Document:
    return parse_document(file, read_content(file))


def read_content(file: Path) -> bytes:
    try:
        with open(file, "rb") as stream:
            return stream.read(BYTES_LIMIT + 1)
    except OSError as error:
        raise ConfigError(printable(f"{file}: {error.strerror}; give the path of a readable config file")) from None


def parse_document(file: Path, content: bytes, totals: Totals | None = None) -> Document:
    """Parse `content`, or raise ConfigError. `file` names the place in messages. An empty file has the root None."""
    try:
        return Document(file, *_parse(content, totals or Totals(), named_json=file.suffix in (".json", ".jsonc")))
    except _Mistake as mistake:
        raise ConfigError(printable(f"{file}:{mistake.line}: {mistake}")) from None


def text_of(content: bytes) -> str:
    """Return the text of a file that has been parsed without error, in the encoding that the parser used."""
    return io.TextIOWrapper(io.BytesIO(content), yaml.reader.Reader(content).encoding).read().removeprefix("\ufeff")


def _parse(content: bytes, totals: Totals, named_json: bool) -> tuple[Any, int]:
    """Return the root value and its line."""
    if len(content) > BYTES_LIMIT:
        raise _Mistake(1, "the file is over 1 MiB; check that it is the config file, or shorten it")
    lines: list[str] = []
    # For bytes that are not text, the parser below reports the place. For text that is not JSON, nothing is to be done.
    with contextlib.suppress(yaml.reader.ReaderError, ValueError, RecursionError):
        lines = (text := text_of(content)).split("\n")
        json.loads(text)
        content = re.sub(_JSON_STRING, _as_yaml_string, text).encode()
    # YAML may take such a comment for a part of the value before it, and report nothing.
    if named_json and (comment := _slash_comment(lines)):
        raise comment
    try:
        return _root(yaml.parse(content, _PARSER), totals)
    except yaml.reader.ReaderError as error:
        cause = f"this is not text that YAML allows ({error.reason})"
        line = content.count(b"\n", 0, error.position) + 1
        raise _Mistake(line, f"{cause}; save the file as UTF-8, with no control characters") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, lines) from None


def _as_yaml_string(string: re.Match[str]) -> str:
    """JSON escapes an emoji as a surrogate pair, which libyaml refuses. YAML has the escapes that Python has."""
    return '"' + str(json.loads(string[0])).encode("unicode_escape").decode().replace('"', '\\"') + '"'


def _root(events: Iterator[Any], totals: Totals) -> tuple[Any, int]:
    documents = _List()
    documents.lines = {}
    for event in events:
        # A '---' with nothing after it makes a document that is an empty scalar.
        if isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
            documents.lines[len(documents)] = _line(event)
            documents.append(_TreeBuilder(events, totals).value(event, 1))
    if len(documents) < 2:
        return documents[0] if documents else None, documents.lines.get(0, 1)
    if not all(isinstance(each, dict) and "apiVersion" in each for each in documents):
        raise _Mistake(documents.lines[1], "a second YAML document starts here; join them, without '---'")
    return documents, documents.lines[0]


def _slash_comment(lines: list[str]) -> _Mistake | None:
    for number, line in enumerate(lines, 1):
        if re.search(r"(?<![^\s,{}\[\]])/[/*]", re.sub(f"{_JSON_STRING}|'[^']*'?|#.*", " ", line)):
            return _Mistake(number, _SLASH_COMMENT)
    return None


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> _Mistake:
    """Name the cause where the parser's own words would not. A tab and a no-break space are invisible in an editor."""
    stopped = error.problem_mark.line if error.problem_mark else 0
    # After an unclosed quote or bracket the parser stops far below the mistake. Its context is where that was opened.
    is_unclosed = re.search("quoted scalar|simple key|flow", error.context or "")
    index = error.context_mark.line if error.context_mark and is_unclosed else stopped
    problem, fix = str(error.problem), "check the indentation, quotes and brackets here"
    if "nesting depth" in problem:  # libyaml reads ahead, so it may reach its own limit before we reach ours
        return _Mistake(index + 1, _TOO_DEEP)
    if comment := _slash_comment(lines[: stopped + 1]):
        return comment
    line_at = dict(enumerate(lines))
    for suspect in (index, stopped):
        if re.match(r"[ -]*\t", line_at.get(suspect, "")) and not is_unclosed:
            return _Mistake(suspect + 1, "a tab indents this line, which YAML forbids; use spaces")
    for suspect in (index, index - 1):
        if re.search(r"^[ -]*\xa0|:\xa0", line_at.get(suspect, "")):
            return _Mistake(suspect + 1, _NO_BREAK_SPACE)
    if "escape" in problem:
        fix = "write the character itself in place of its escape, and a backslash as two"
    elif symbol := re.search(r"^[ -]*([@`%])|[:-] +([*@`%]|\{(?=\w+\}))", line_at.get(index, "")):
        fix = f"remove this {symbol[1] or symbol[2]!r}, or put the value that starts with it in quotes"
    return _Mistake(min(index + 1, len(lines) or index + 1), f"this is not valid YAML ({problem}); {fix}")


class _TreeBuilder:
    """Builds one document from the parser's events, and counts its values, text and depth against the limits."""

    def __init__(self, events: Iterator[Any], totals: Totals) -> None:
        self._events = events
        self._totals = totals
        # For each anchor: its value, how much that contains, and how deep values are nested in it.
        self._anchors: dict[str, tuple[Any, Totals, int]] = {}
        self._deepest = 0

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                fix = f"define &{event.anchor:.60} above it and outside it, or put the value in quotes"
                raise _Mistake(_line(event), f"*{event.anchor:.60} refers to nothing; {fix}")
            value, size, height = self._anchors[event.anchor]
            self._count(event, size.values, size.characters, depth + height)
            return value
        if event.tag not in (None, "!", *_CORE_TAGS):
            raise _Mistake(_line(event), f"the tag {event.tag!r:.60} means nothing here; remove it, or use quotes")
        values, characters = self._totals.values, self._totals.characters
        deepest, self._deepest = self._deepest, 0
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag in ("!", "tag:yaml.org,2002:str") if event.tag else event.style
            value = Written(event.value, event.value, quoted=True) if is_text else read_scalar(event.value)
        else:
            value = self._mapping(depth) if isinstance(event, yaml.MappingStartEvent) else self._list(depth)
        if event.anchor:
            size = Totals(self._totals.values - values, self._totals.characters - characters)
            self._anchors[event.anchor] = value, size, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._totals.values += values
        self._totals.characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > DEPTH_LIMIT:
            raise _Mistake(_line(event), _TOO_DEEP)
        if self._totals.characters > CHARACTERS_LIMIT:
            raise _Mistake(_line(event), "there is over 2 MiB of text, with aliases expanded; use less")
        if self._totals.values > VALUES_LIMIT:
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
            if re.match(r"//|/\* ", key.text) and not key.quoted:
                raise _Mistake(line, _SLASH_COMMENT)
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
