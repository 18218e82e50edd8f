"""What `devlet mock` has done to the devices. Like real damage, it outlasts the agent."""

import contextlib
from pathlib import Path
from typing import Literal, Self

import msgspec

from devlet.drivers.mock.settings import MockSettings

Action = Literal["fail", "heal", "unplug", "plug"]


class Mishaps(msgspec.Struct):
    faults: dict[str, str] = {}
    healed: dict[str, str] = {}
    """The config's faults that were healed, so that another text there is a new fault."""
    unplugged: set[str] = set()

    @classmethod
    def read(cls, file: Path) -> Self:
        # A dry run need not be root.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=cls)
        return cls()

    def write(self, file: Path) -> None:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(".tmp")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(file)

    def fault(self, settings: MockSettings, id: str) -> str | None:
        configured = settings.faults.get(id)
        return self.faults.get(id) or (None if self.healed.get(id) == configured else configured)

    def apply(self, settings: MockSettings, action: Action, id: str, reason: str) -> None:
        """Raises ValueError for what cannot be done."""
        if (whole := settings.wholes().get(id)) is None:
            raise ValueError(f"there is no device {id!r:.100}; 'devlet status' lists them")
        if whole != id and {"heal": self.fault(settings, whole), "plug": whole in self.unplugged}.get(action):
            raise ValueError(f"{id} is a part of {whole}; {action} that first")
        match action:
            case "fail":
                self.faults[id] = reason
            case "heal":
                self.faults.pop(id, None)
                if id in settings.faults:
                    self.healed[id] = settings.faults[id]
            case "unplug":
                self.unplugged.add(id)
            case "plug":
                self.unplugged.discard(id)
