"""Network interfaces by claim, set up by the host's CNI plugins.

Every command imports this package for its `formats.py`, so the driver is imported only when it is asked for.
"""

import importlib
from typing import Any

_MODULES = {"Networks": "driver", "NetworkSettings": "settings"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
