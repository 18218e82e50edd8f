"""The types through which a built-in driver adds to devlet's config loading and command line.

A driver may not import the config loader or the command line, and they may not import a driver. Both sides import
these types instead. They are not part of the public driver API. `devlet/drivers/__init__.py` says where each is used.

An "entry" is one item under `drivers:` in the config file: a driver's class with its name and settings.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from devlet.model.device import Device, Skipped
from devlet.model.driver import Driver
from devlet.model.errors import ConfigError
from devlet.model.names import printable
from devlet.model.schema import Invalid, KeyPath

if TYPE_CHECKING:
    from devlet.model.doctor import Result


class Document(msgspec.Struct, frozen=True):
    """A parsed YAML or JSON file that remembers the line of every value."""

    file: Path
    root: Any
    """A tree of dicts and lists with `Written` leaves. Each dict and list has `lines`, by key or index.

    It is None for an empty file.
    """
    first_line: int

    def place(self, path: KeyPath = ()) -> str:
        """Return FILE:LINE of the value at `path`. If it is missing, use the nearest value that would contain it."""
        line, value = self.first_line, self.root
        for step in path:
            if step not in getattr(value, "lines", ()):
                break
            line, value = value.lines[step], value[step]
        return f"{self.file}:{line}"

    def error(self, problem: Invalid, under: KeyPath = ()) -> ConfigError:
        """Put FILE:LINE before `problem`, whose path starts at the value `under`."""
        return ConfigError(printable(f"{self.place((*under, *problem.path))}: {problem}"))


@dataclass(frozen=True)
class When:
    """The nodes that an entry applies to. A node must match one of the globs in `names`, and have all the `labels`."""

    names: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BaseEntry:
    """The fields of an entry that another plugin's config can supply. The loader's `Entry` adds the rest."""

    driver: type[Driver[Any]]
    name: str
    """The DRA driver name. It also names the folder that holds the driver's state on the node."""
    domain: str
    """The prefix of the entry's resource names under the Device Plugin API."""
    settings: Any = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The values that the config sets on the driver object, in place of those of its class."""
    when: When = field(default_factory=When)
    place: str = ""
    """Where the entry was written, as FILE:LINE, for messages."""
    warnings: tuple[str, ...] = ()
    """What the agent logs about the entry when it starts."""
    option_variables: Mapping[str, str] = field(default_factory=dict)
    """For an option of `devlet run`, such as --listen, the variable from which the replaced plugin read it."""


class Converted(NamedTuple):
    """Another plugin's config in devlet's own format."""

    text: str
    losses: Sequence[str]
    """A warning for each resource that will lack devices. `text` has them as comments too."""


class Flag(msgspec.Struct, frozen=True):
    """A command-line option of another plugin. It takes one value, and may be given several times."""

    name: str
    metavar: str
    help: str


FlagValues = Mapping[str, Sequence[str]]
"""The values of each `Flag` that was given, in order, by its name with the dashes."""

Parse = Callable[[Path, bytes], Document]
"""Parses YAML or JSON, or raises ConfigError. The path only names the place in messages."""


class ChecksEntry:
    """A base for a driver that must check more than the `__post_init__` of its settings can see."""

    @classmethod
    def check_entry(cls, name: str, settings: Any) -> None:
        """Raise `Invalid` with the path of the wrong key in the entry. The loader adds the file and the line."""
        raise NotImplementedError


class ChecksParams:
    """A base for a driver whose `prepare` refuses parameters that their type allows."""

    def check_params(self, params: Any, set_by_claim: Sequence[str]) -> None:
        """Raise `Rejected` as `prepare` would. This runs on a thread, before a claim is prepared before binding.

        A `prepare` that fails there keeps its devices from other claims, which a claim's author must not cause.
        """
        raise NotImplementedError


class KeepsAllocationFiles:
    """A base for a driver that keeps part of an allocation's state outside the ledger, which its `release` removes."""

    def remove_files(self, allocation_id: str) -> None:
        """This runs on a thread, in place of a `release` that `devlet clear` has given up. It must not raise."""
        raise NotImplementedError


class ChecksNode:
    """A base for a driver that adds checks of the node's hardware to `devlet doctor`."""

    def check_node(self) -> "list[Result]":
        """This runs on a thread, in place of every hook and perhaps beside an agent, so it must change nothing."""
        raise NotImplementedError


class Replaced(NamedTuple):
    """The names that workloads know another plugin by."""

    name: str
    domain: str
    classes: Mapping[str, Mapping[str, str]]
    """For each of its DeviceClasses, the attributes that the class selects on."""


class ReplacesPlugin:
    """A base for a driver whose settings can make it stand in for another plugin."""

    @classmethod
    def replaced(cls, settings: Any) -> Replaced | None:
        """The entry's own `name` and `domain` win over those given here."""
        raise NotImplementedError


class KnowsDomain:
    """A base for a driver that spells out its resources' full names, as in a variable or an attribute."""

    domain: str
    """The entry's domain. It is one of the entry's `attributes`, so it is set before `start`."""


class NamesFiles:
    """A base for a driver whose settings name files beside the config, which `devlet manifests` carries to the pod."""

    config_folder: str = "."
    """The folder that those paths start from. It is one of the entry's `attributes`, so it is set before `start`."""

    @classmethod
    def files_of(cls, settings: Any) -> Sequence[str]:
        """Each path as the config spells it. Every one of them starts with "./" or "../".

        Raise `Failure` if the settings name a file that may not be carried.
        """
        raise NotImplementedError


class HeldOnly(Device):
    """A device that is offered to nobody, but is still there for the containers that have it.

    Yield a `Skipped` with it that says why. The agent notices by that when it comes and goes.
    """


class Caution(Skipped):
    """A warning about something that `discover` does offer. The agent logs it once, and `devlet devices` shows it."""


class SeesOtherHolders:
    """A base for a driver whose `discover` leaves out hardware that is in use, perhaps by another entry's pod.

    The agent runs `discover` again when another entry gives hardware up, since the kernel may send no event for that.
    """


@dataclass(frozen=True)
class SurveyLine:
    """One line of `devlet devices` with no config. The field names are the keys of its JSON output."""

    kind: str
    description: str
    """Text that is safe to print, whatever the device calls itself."""
    nodes: tuple[str, ...]
    resource: str
    config: dict[str, object]
    """The rule that would offer it. Empty if it cannot be offered."""
    warning: str | None = None


class Size(NamedTuple):
    """What an entry's settings ask the agent to keep in memory. A rule that matches hardware counts as one device."""

    resources: int
    devices: int
    shares: int


class DeclaresSize:
    """A base for a driver whose settings make many devices or shares out of a few words. The loader limits the sum."""

    @classmethod
    def size_of(cls, settings: Any) -> Size:
        raise NotImplementedError


class ControlRequest(msgspec.Struct, frozen=True):
    """What a driver's own subcommand returns. devlet sends it to the agent that runs the driver on this node."""

    driver: str
    arguments: Mapping[str, Any]
    """The JSON values that `HandlesCommands.handle_command` gets."""
    outcome: str
    """The line to print when the agent has published the change."""


class HandlesCommands:
    """A base for a driver whose own subcommands change its devices while the agent runs."""

    def handle_command(self, command: str, arguments: Mapping[str, Any]) -> None:
        """Make the change, or raise ValueError with the reason. This runs on the event loop, so it must be quick."""
        raise NotImplementedError
