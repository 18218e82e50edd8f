"""A config file of one driver, being written for a person to read."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

import yaml

from devlet.model.names import printable


class Quoted(str):
    """Text that another YAML tool might take for a number."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"'))


def _yaml(keys: dict[str, Any], flow: bool | None) -> str:
    return yaml.dump(keys, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, width=math.inf)


def _comments(notes: list[str]) -> str:
    return "".join(f"# {printable(note)}\n" for note in dict.fromkeys(notes))


@dataclass
class Draft:
    origin: str
    type: str
    name: str
    domain: str
    notes: list[str]
    resources: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, rules: list[dict[str, Any]], notes: list[str]) -> None:
        self.resources[name] = _comments(notes) + _yaml({name: rules if len(rules) > 1 else rules[0]}, flow=None)

    def text(self) -> str:
        keys = {"name": self.name} | ({} if self.domain == self.name else {"domain": self.domain})
        return (
            _comments([f"Converted from {self.origin}. Resource names are the same.", *self.notes])
            + f"drivers:\n  - type: {self.type}\n"
            + textwrap.indent(_yaml(keys, flow=False), " " * 4)
            + "    api: device-plugin  # remove this line to serve claims too\n    resources:\n"
            + textwrap.indent("".join(self.resources.values()), " " * 6)
        )
