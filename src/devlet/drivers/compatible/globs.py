"""Matches the host's files against globs in Go's syntax, which generic-device-plugin's config uses.

Python's glob module would match other files. In Go's `filepath.Match`, `[^a]` negates and `[!a]` does not, a backslash
escapes the next character, and `*` matches a leading dot. The order of the matches decides the device IDs, so it is
Go's order too. One scan reads a limited number of names, because a glob can follow links in a circle.
"""

import os
import posixpath
import re

import devlet

# How many names all the patterns of one scan may read. A large /dev has a few thousand.
NAMES_LIMIT = 100_000

_MEMBER = r"(?:\\.|[^\\\]-])"
_RANGE = re.compile(rf"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL)
_TOKEN = re.compile(rf"\[(?P<negated>\^?+)(?P<ranges>(?:{_MEMBER}(?:-{_MEMBER})?+)++)\]|\\.|[^\[\\]", re.DOTALL)


class TooBroad(Exception):
    """A group of paths matches more than devlet can offer. The text says which limit it passed."""


def is_literal(pattern: str) -> bool:
    return not any(symbol in pattern for symbol in "*?[\\")


def compile_part(part: str) -> re.Pattern[str]:
    """Compile the glob for one component of a path. Raises ValueError if it is malformed."""
    chunks, position = [""], 0
    while position < len(part):
        if not (token := _TOKEN.match(part, position)):
            raise ValueError(f"{part[position:]!r:.60} is not a valid glob; close each '[', or escape it with '\\'")
        position = token.end()
        if token[0] == "*":
            chunks.append("")
        elif token["ranges"]:
            pairs = [(low[-1], (high or low)[-1]) for low, high in _RANGE.findall(token["ranges"])]
            members = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in pairs if low <= high)
            chunks[-1] += f"[{token['negated']}{members or '/'}]"  # an empty set matches nothing, like '/'
        else:
            chunks[-1] += "." if token[0] == "?" else re.escape(token[0][-1])
    # The text between two stars can always take its first match. Atomic groups say so, which prevents backtracking.
    middle = "".join(f"(?>.*?{chunk})" for chunk in chunks[1:-1])
    return re.compile(chunks[0] + middle + (f".*{chunks[-1]}" if len(chunks) > 1 else ""), re.DOTALL)


def as_python_glob(pattern: str) -> str:
    """Translate a valid Go glob into Python's syntax, which devlet's own config uses."""

    def translated(token: re.Match[str]) -> str:
        if not token["ranges"]:
            return f"[{token[0][-1]}]" if len(token[0]) == 2 and token[0][-1] in "*?[" else token[0][-1]
        members = [f"{low[-1]}-{high[-1]}" if high else low[-1] for low, high in _RANGE.findall(token["ranges"])]
        # Python's sets have no escapes. ']' is literal only at the start, '!' only after it, and '-' only at the end.
        members.sort(key=lambda member: {"]": -1, "!": 1, "-": 2}.get(member[0], 0))
        return "!" if members == ["!"] and not token["negated"] else f"[{token['negated'] and '!'}{''.join(members)}]"

    return re.sub(r"\*+", "*", _TOKEN.sub(translated, pattern))


class Scan:
    """One pass over the host's files, which counts the names that it reads."""

    def __init__(self, host: devlet.Host) -> None:
        self._host = host
        self._budget = NAMES_LIMIT
        self.folders: set[str] = set()
        """The folders that the results depend on. The driver watches them."""

    def names(self, folder: str) -> list[str]:
        self.folders.add(folder)
        try:
            names = os.listdir(self._host.path(folder))
        except OSError:
            names = []
        self._budget -= len(names) + 1
        if self._budget < 0:
            raise TooBroad(f"matching takes over {NAMES_LIMIT} names; use a narrower pattern")
        return sorted(names, key=os.fsencode)

    def glob(self, pattern: str) -> list[str]:
        """Return the matching host paths, sorted by their bytes. A link is matched by its own name."""
        if is_literal(pattern):
            return [pattern] if self._exists(pattern) else []
        parts = pattern.split("/")[1:]
        first = next(index for index, part in enumerate(parts) if not is_literal(part))
        found = ["/" + "/".join(parts[:first])]
        for part in parts[first:]:
            fits = compile_part(part).fullmatch
            found = [posixpath.join(folder, name) for folder in found for name in self.names(folder) if fits(name)]
        return sorted(found, key=os.fsencode)

    def _exists(self, path: str) -> bool:
        self.folders.add(posixpath.dirname(path))
        try:
            self.folders.add(posixpath.dirname(self._host.resolve(path)))
            return self._host.path(path).exists()
        except OSError:
            return False
