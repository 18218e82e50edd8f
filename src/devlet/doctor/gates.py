"""The kubelet's release, and whether it and the API server have DRA on."""

from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from devlet.doctor.processes import Process
from devlet.doctor.runtimes import release_of
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok, some

_OLDEST = (1, 31)
_DRA_BY_DEFAULT = (1, 34)
_GATE = "DynamicResourceAllocation"
TURN_ON_DRA = (
    f"upgrade to Kubernetes 1.34, or set --feature-gates={_GATE}=true on the API server, scheduler, controller manager "
    "and kubelet, and enable resource.k8s.io in the API server's --runtime-config"
)


def kubelet_config(kubelet: Process | None) -> dict[str, Any]:
    """Its feature gates and runtime endpoint: the file, then the drop-ins, then the flags."""
    if kubelet is None:
        raise CannotCheck("no process named kubelet shows in /proc")
    gates: dict[str, bool] = {}
    endpoint = None
    try:
        names = kubelet.flags("--config")
        for folder in kubelet.flags("--config-dir"):
            names += [f"{folder}/{path.name}" for path in sorted(kubelet.path(folder).glob("*.conf"))]
        for name in names:
            file = yaml.safe_load(kubelet.path(name).read_text()) or {}
            gates.update(file.get("featureGates") or {})
            endpoint = file.get("containerRuntimeEndpoint", endpoint)
    except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise CannotCheck(f"the kubelet's config cannot be read: {error}") from None
    for pair in ",".join(kubelet.flags("--feature-gates")).split(","):
        name, _, value = pair.partition("=")
        gates[name.strip()] = value.strip().lower() in ("true", "t", "1")
    return {"gates": gates, "endpoint": kubelet.flag("--container-runtime-endpoint") or endpoint}


def check_version(version: str) -> Result:
    if () < release_of(version) < _OLDEST:
        return finding("kubelet-version", f"the kubelet is {version}, older than devlet supports", "upgrade to 1.31+")
    return ok("kubelet-version", f"the kubelet is {version}")


def check_dra(served: str | None, needed_by: Sequence[str], version: str, kubelet: Process | None) -> Iterator[Result]:
    """`served` is the API's version of resource.k8s.io. `needed_by` are the drivers that have no other API."""
    if served is None:
        if needed_by:
            yield finding("dra", f"the cluster has no DRA, and {some(needed_by)} serves nothing else", TURN_ON_DRA)
        else:
            yield ok("dra", f"the cluster has no DRA, so only the Device Plugin API is served; for DRA, {TURN_ON_DRA}")
        return
    api, release = f"the API server has resource.k8s.io/{served}", release_of(version)
    by_default = release >= _DRA_BY_DEFAULT if release else None
    try:
        gates = kubelet_config(kubelet)["gates"]
        # From 1.32 it is a beta gate, and before that an alpha one.
        on = gates.get(_GATE, by_default or gates.get("AllBeta" if release >= (1, 32) else "AllAlpha", by_default))
        reason = "the kubelet's release is not known"
    except CannotCheck as unseen:
        on, reason = by_default or None, str(unseen)
    if on is None:
        yield not_checked("dra", f"{api}; the kubelet's {_GATE} gate is unknown: {reason}")
    elif on:
        yield ok("dra", api)
    else:
        fix = f"set {_GATE}: true under featureGates in the kubelet's config, or in its --feature-gates, and restart it"
        yield finding("dra", f"{api}, but the kubelet's {_GATE} gate is off", fix)
