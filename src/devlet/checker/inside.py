"""What the checker and its probe tell each other."""

import msgspec

STATE_FILE = "probe.json"
MODE_FILE = "probe.mode"


class Launch(msgspec.Struct):
    driver: str | None
    config: str | None
    root: str
    node_name: str
    kubeconfig: str
    confined: bool


class Inside(msgspec.Struct):
    unready: list[str] = msgspec.field(default_factory=lambda: ["the agent is starting"])
    held: int = 0
    """How many allocations are not yet released."""
    at_work: int = 0
    """How many calls of prepare and release have not returned."""
    ids: dict[str, list[str]] = {}
    hooks: list[str] = []
    broken: str = ""
    """Why the driver cannot pass, whatever is being tried."""
    config_error: str = ""
