"""The clusters that `make test-matrix` runs on, as settings for the `realnode` script."""

_DRA = ("DynamicResourceAllocation",)
_SINCE_1_33 = ("DRADeviceTaints", "DRAPartitionableDevices")
CONTAINERD = {"trixie": "1.7", "forky": "2.1"}


def _setup(kubernetes: str, suite: str, *gates: str) -> dict[str, str]:
    return {"K8S": kubernetes, "SUITE": suite, "GATES": ",".join(f"{gate}=true" for gate in gates)}


SETUPS = {
    "1.31.4": _setup("1.31.4", "trixie", *_DRA),
    "1.32.3": _setup("1.32.3", "forky", *_DRA),
    "1.33.4": _setup("1.33.4", "forky", *_DRA, *_SINCE_1_33, "DRAAdminAccess", "DRAPrioritizedList"),
    "1.34.3": _setup("1.34.3", "forky"),
    "1.34.3-alpha": _setup(
        "1.34.3", "trixie", *_SINCE_1_33, "DRAConsumableCapacity", "DRAExtendedResource", "ResourceHealthStatus"
    ),
}


def marks_of(name: str) -> str:
    """The marks of the tests that run on this set-up, for pytest's -m."""
    return "matrix or gates" if SETUPS[name]["K8S"] == SETUPS["1.34.3-alpha"]["K8S"] else "matrix"


def settings_of(name: str) -> dict[str, str]:
    if name not in SETUPS:
        raise ValueError(f"there is no set-up {name!r}; choose from {', '.join(SETUPS)}")
    return SETUPS[name]
