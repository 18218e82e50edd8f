"""The registry of the built-in drivers. Each driver is one folder here and one line in `BUILT_IN`.

No code outside this package names a driver. A command that needs something particular to a driver calls
`optional_modules`, and each folder that has a module of that name supplies it:

- `formats.py` reads the config of other plugins. It has `FLAGS`, `read(document, flags, parse)`,
  `convert(entries, host)` and `as_file(entries, document, flags)`. Each returns None for a config that is not its own.
  `devlet.model.foreign` has what such readers share, such as the search through manifests and a chart's values.
- `commands.py` adds subcommands to `devlet`. It has `COMMANDS`, a list of Click commands that each return a
  `ControlRequest`. The driver's class extends `HandlesCommands` to carry them out.
- `doctor.py` adds checks to `devlet doctor`.
- `schemas.py` has `SCHEMAS`: for each NAME of `devlet schema NAME`, a function that returns a JSON Schema.
- `survey.py` lists hardware for `devlet devices` with no config. It has `survey(host)`, which returns `SurveyLine`s,
  and `example_entry(found)`. One that sets `IS_GENERAL` loses its lines for the nodes that another survey lists.

The types named here are in `devlet.model.extensions`. The folder `compatible` has no line in `BUILT_IN`, because no
`type` selects its drivers: its `formats.py` does. The folder `sriov` has its lines in `PRESET_CLASSES`.

A driver imports only `model`, `platform` and `hardware` from devlet, and never another driver. Importing this package
imports no driver, so an agent loads only the drivers that its config uses.
"""

import importlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

BUILT_IN = {
    "compute-domain": "devlet.drivers.computedomain:ComputeDomains",
    "gpu": "devlet.drivers.gpu.driver:Gpus",
    "mock": "devlet.drivers.mock:Mock",
    "host": "devlet.drivers.host:HostDevices",
    "cdi": "devlet.drivers.cdi:CdiDevices",
    "volumes": "devlet.drivers.volumes:Volumes",
    "network": "devlet.drivers.network:Networks",
    "vfio": "devlet.drivers.vfio.driver:Vfio",
    "exec": "devlet.drivers.exec.driver:Exec",
}
"""The class behind each `type` of the config file."""
PRESET_CLASSES = {
    "host": {
        "sriov": "devlet.drivers.sriov.functions:SriovFunctions",
        "shared-rdma": "devlet.drivers.sriov.shared_rdma:SharedRdma",
    },
}
"""By `type`, the values of `preset` that need other hooks and settings, and so select another class."""


def optional_modules(name: str) -> Iterator[ModuleType]:
    """Import the module `name` of each driver that has one, in the order of the folders' names."""
    for file in sorted(file for folder in __path__ for file in Path(folder).glob(f"*/{name}.py")):
        yield importlib.import_module(f"{__name__}.{file.parent.name}.{name}")
