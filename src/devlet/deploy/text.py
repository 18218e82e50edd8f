"""Objects as YAML that every parser reads alike."""

import math
import re
from collections.abc import Iterable
from typing import Any

import yaml

from devlet.deploy.install import Object

# kubectl's parser takes more bare words for booleans and numbers than this one does, such as y and 1e3.
_RISKY = re.compile(r"[yYnN]|[-+.]*[0-9].*", re.DOTALL)
# Parsers disagree on whether these end a line.
_ODD_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    style = '"' if _ODD_BREAKS.search(text) else "|" if "\n" in text else '"' if _RISKY.fullmatch(text) else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(str, _string)
_Dumper.add_multi_representer(str, _string)


def as_yaml(objects: Iterable[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=math.inf, allow_unicode=True)
