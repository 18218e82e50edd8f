"""Go's regular expressions on Python's engine.

Go's engine never backtracks. Python's does, and holds every thread meanwhile, so a pattern that could is refused.
"""

import re

# How many ways of matching an open repeat counts as: about the length of a device's name.
_REPEAT = 32
_WAYS_LIMIT = 8 * _REPEAT**3
_NAMED_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
_TOKEN = re.compile(
    r"(?P<set>\[\^?+\]?+(?:\[:\w+:\]|\\.|[^\]\\])*+\])"
    r"|(?P<repeat>(?:[*+?]|\{(?P<least>\d+)(?:,(?P<most>\d*))?\})\??)"
    r"|(?P<flags>\(\?[ims]+\))"
    r"|(?P<open>\((?:\?(?:P<\w+>|[-ims]*:))?)"
    r"|\\.|.",
    re.DOTALL,
)
_TOO_SLOW = "it repeats too much to be matched quickly; use at most three of '*' and '+' in a row, and do not nest them"


def _set_member(found: re.Match[str]) -> str:
    if found[1] and found[1] not in _NAMED_CLASSES:
        raise ValueError(f"{found[0]} is not supported; list the characters")
    return _NAMED_CLASSES[found[1]] if found[1] else found[0] if len(found[0]) == 2 else "\\" + found[0]


def _repeated(ways: int, token: re.Match[str]) -> int:
    if token[0][0] == "?":
        return ways + 1
    if ways > 1 or max(int(token["least"] or 0), int(token["most"] or 0)) > 1000:
        raise ValueError(_TOO_SLOW)
    if token["least"] and token["most"] != "":
        return min(_REPEAT, max(0, int(token["most"] or 0) - int(token["least"])) + 1)
    return _REPEAT


def compile_regex(pattern: str) -> re.Pattern[str]:
    """Raises ValueError, with a fix."""
    text = ""
    # In the innermost group: the ways of its finished branches, of this branch before its last item, and of that item.
    branches, before, last = 0, 1, 1
    outer: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(pattern):
        piece = token[0]
        if re.fullmatch(r"\\[1-9]", piece) or (piece == "(" and pattern.startswith("?", token.end())):
            raise ValueError("back-references and look-arounds are not supported; remove them")
        if token["repeat"]:
            last = _repeated(last, token)
        elif token["open"]:
            outer.append((branches, before * last))
            branches, before, last = 0, 1, 1
        elif piece == ")" and outer:
            last = branches + before * last
            branches, before = outer.pop()
        elif piece == "|":
            branches, before, last = branches + before * last, 1, 1
        else:
            before, last = before * last, 1
        if token["set"]:
            piece = "[" + re.sub(r"\[:(\w+):\]|\\.|[\[&~|]", _set_member, piece[1:])
        # Python alone would take "{,5}" for a repeat.
        text += {r"\z": r"\Z", "{": r"\{"}.get(piece, piece)
    if branches + before * last > _WAYS_LIMIT:
        raise ValueError(_TOO_SLOW)
    try:
        return re.compile(text, re.ASCII)
    except (re.error, RecursionError) as error:
        raise ValueError(f"it is no valid regular expression ({error}); write it like '^ttyUSB[0-9]*$'") from None
