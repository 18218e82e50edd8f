"""What the operator configures, and what a claim says."""

import signal
from dataclasses import dataclass, field
from typing import Literal

_PODS_LIMIT = 1000


@dataclass(frozen=True)
class Program:
    """What each daemon supervises."""

    command: list[str]
    reload_signal: str | None = None
    """Sent when the list of nodes changes. With none, the command is started again."""
    probe: list[str] = field(default_factory=list)
    """A command that succeeds when it is ready. With none, it is ready while it runs."""
    probe_output: str | None = None
    """What the probe must also print."""

    def __post_init__(self) -> None:
        if not self.command:
            raise ValueError("command is empty; give the program and its arguments as a list")
        if self.reload_signal not in (None, *signal.Signals.__members__):
            raise ValueError(f"{self.reload_signal!r:.40} is not a signal; write it like SIGHUP")


@dataclass(frozen=True)
class Settings:
    fabric: Literal["tcp", "nvidia-imex"] = "tcp"
    daemon: Program | None = None
    image: str | None = None
    """For the daemons. The default is the agent's own."""
    port: int = 50010
    """Of the tcp fabric."""
    pods_per_node: int = 32
    """How many claims a node serves at once, of any domains. Under nvidia-imex it is one."""

    def __post_init__(self) -> None:
        if not 1 <= self.port <= 65535:
            raise ValueError(f"port is {self.port}; use 1 to 65535")
        if not 1 <= self.pods_per_node <= _PODS_LIMIT:
            raise ValueError(f"podsPerNode is {self.pods_per_node}; use 1 to {_PODS_LIMIT}")


@dataclass(frozen=True)
class Params:
    """The controller writes these into templates, but any pod's author can write them too."""

    domain_name: str = ""
    domain_uid: str = ""
    domain_namespace: str = ""
