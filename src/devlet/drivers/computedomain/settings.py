"""The compute-domain driver's settings in the config file, and the parameters that its claims carry.

The agent, the controller and the daemons all load the same config, so one class has the settings of all three.
"""

import signal
from dataclasses import dataclass, field
from typing import Literal

_PODS_LIMIT = 1000


@dataclass(frozen=True)
class Program:
    """A command that each daemon runs and keeps running, such as the fabric's own service."""

    command: list[str]
    reload_signal: str | None = None
    """The signal to send when the list of nodes changes. Without one, the command is restarted."""
    probe: list[str] = field(default_factory=list)
    """A command that succeeds when the program is ready. Without one, the program is ready while it runs."""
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
    """The daemons' container image. The default is the agent's own."""
    port: int = 50010
    """The port on which the daemons of the tcp fabric listen."""
    pods_per_node: int = 32
    """How many claims a node serves at once, across all domains. With nvidia-imex it is always one."""

    def __post_init__(self) -> None:
        if not 1 <= self.port <= 65535:
            raise ValueError(f"port is {self.port}; use 1 to 65535")
        if not 1 <= self.pods_per_node <= _PODS_LIMIT:
            raise ValueError(f"podsPerNode is {self.pods_per_node}; use 1 to {_PODS_LIMIT}")


@dataclass(frozen=True)
class Params:
    """Name a claim's domain. The controller puts them in its templates, but a pod's author can forge them."""

    domain_name: str = ""
    domain_uid: str = ""
    domain_namespace: str = ""
