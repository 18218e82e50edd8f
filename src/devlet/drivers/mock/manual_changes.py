"""The faults and unplugged devices that `devlet mock` has caused.

They are stored in a JSON file in the driver's folder on the node. Like damage to real hardware, they therefore outlast
a restart of the agent. They override the `faults` of the config.
"""

import contextlib
from pathlib import Path
from typing import Self

import msgspec

from devlet.drivers.mock.settings import MockSettings
from devlet.platform.files import replace_with


class ManualChanges(msgspec.Struct):
    faults: dict[str, str] = {}
    healed: dict[str, str] = {}
    """The text of each fault in the config that was healed. If the config's text changes, the fault is back."""
    unplugged: set[str] = set()

    @classmethod
    def read(cls, file: Path) -> Self:
        # The file may be missing, and `devlet devices` may run as a user who cannot read it.
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(file.read_bytes(), type=cls)
        return cls()

    def write(self, file: Path) -> None:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        replace_with(file, lambda temporary: temporary.write_bytes(msgspec.json.encode(self)))

    def fault(self, settings: MockSettings, id: str) -> str | None:
        configured = settings.faults.get(id)
        return self.faults.get(id) or (None if self.healed.get(id) == configured else configured)

    def apply(self, settings: MockSettings, action: str, id: str, reason: str) -> None:
        """Carry out one action of `devlet mock`, or raise ValueError with the reason why it cannot be done."""
        if (whole := settings.whole_ids().get(id)) is None:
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
            case _:
                raise ValueError(f"this agent cannot {action!r:.40} a device; it may be of an older release")
