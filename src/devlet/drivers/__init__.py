"""The registry of the built-in drivers. Each driver is one folder here and one line in `BUILT_IN`.

No code outside this package names a driver. A command that needs something particular to a driver calls
`optional_modules`, and each folder that has a module of that name supplies it:

- `formats.py`: config files of other plugins that the driver can read and convert.
- `commands.py`: commands that the driver adds to the `devlet` program.
- `doctor.py`: checks that the driver adds to `devlet doctor`.
- `survey.py`: what `devlet devices` shows when it is given no config.

Importing this package imports no driver, so an agent loads only the drivers that its config uses.
"""

import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

BUILT_IN = {
    "compute-domain": "devlet.drivers.computedomain:ComputeDomains",
    "mock": "devlet.drivers.mock:Mock",
    "host": "devlet.drivers.host:HostDevices",
    "volumes": "devlet.drivers.volumes:Volumes",
    "network": "devlet.drivers.network:Networks",
}
"""The class behind each `type` of the config file."""


def optional_modules(name: str) -> Iterator[ModuleType]:
    """Import the module `name` of each driver that has one, in the order of the folders' names."""
    for file in sorted(Path(__file__).parent.glob(f"*/{name}.py")):
        yield importlib.import_module(f"{__name__}.{file.parent.name}.{name}")
