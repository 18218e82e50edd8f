"""A program's state for one allocation: a folder of text files, which the ledger keeps between hooks.

A file needs no agent to be written, so it survives a kill at any moment. The folder is filled from the ledger before a
hook, and copied to the ledger and removed afterwards. A folder that is still there is therefore from a hook that was
interrupted, and is newer than the ledger. But a file that is missing or empty in it may have been cut short, so the
ledger's value is used for that.

The caller holds the devices' locks. A state that cannot be stored stays in its folder, so `release` still finds it.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from devlet.platform.files import TEMPORARY_SUFFIX, ensure_content

STATE_BYTES_LIMIT = 128 * 1024
_KEY = "files"


class StateFolder:
    def __init__(self, path: Path, ledger_state: MutableMapping[str, Any]) -> None:
        self.path = path
        self._ledger_state = ledger_state

    def _stored(self) -> Mapping[str, str]:
        return dict(self._ledger_state.get(_KEY, {}))

    def restore(self) -> dict[str, str]:
        """Fill the folder, and return its files."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        for name, text in self._stored().items():
            file = self.path / name
            if not (os.path.lexists(file) and file.lstat().st_size):
                ensure_content(file, text.encode())
        return self._read()[0]

    def store(self) -> str | None:
        """Move the files into the ledger. If they do not fit there, leave them and return the reason."""
        files, problem = self._read()
        if not problem:
            if files != self._stored():
                self._ledger_state[_KEY] = files
            self.remove()
        return problem

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def _read(self) -> tuple[dict[str, str], str | None]:
        files, problem, room = {}, None, STATE_BYTES_LIMIT
        for file in sorted(self.path.glob("*")):
            if file.name.endswith(TEMPORARY_SUFFIX):
                continue
            try:
                if file.is_symlink() or not file.is_file():
                    raise ValueError
                with file.open("rb") as opened:
                    name, content = file.name.encode().decode(), opened.read(room + 1)
                text = content.decode() if len(content) <= room else None
            except (OSError, ValueError):
                problem = f"{file.name!r:.80} in $DEVLET_STATE is not a file of UTF-8 text; keep it in $DEVLET_DATA"
                continue
            if text is None or (size := len(json.dumps({name: text}))) > room:
                problem = f"$DEVLET_STATE holds over {STATE_BYTES_LIMIT} bytes; keep large data in $DEVLET_DATA"
            else:
                files[name], room = text, room - size
        return files, problem
