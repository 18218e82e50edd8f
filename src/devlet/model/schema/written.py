"""Scalars as a text file has them, before a type gives them a meaning."""

import math
import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Written:
    """A scalar from a text file. `value` is what it means where no one type is asked for."""

    text: str
    value: str | int | float | bool | None
    quoted: bool = False


def read_scalar(text: str) -> Written:
    """By YAML 1.2's core rules, less those that mangle IDs or have no JSON form: leading zeros, octal, infinity."""
    if text in ("", "~", "null", "Null", "NULL"):
        return Written(text, None)
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return Written(text, text[0] in "tT")
    if len(text) <= 64:
        if re.fullmatch(r"[-+]?(0|[1-9][0-9]*)|0x[0-9a-fA-F]+", text):
            return Written(text, int(text, 0))
        if re.fullmatch(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?", text):
            return Written(text, float(text) if math.isfinite(float(text)) else text)
    return Written(text, text)
