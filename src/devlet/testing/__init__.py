"""Test a driver on a simulated node, where the real agent talks to a kubelet and an API server over real sockets.

pytest imports this package in every project that has devlet installed, so each name is loaded at its first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devlet.sim.controlplane.scheduler import Unschedulable
    from devlet.sim.objects import PodFailure
    from devlet.testing.node import SimulatedNode
    from devlet.testing.workloads import SimulatedClaim, SimulatedPod

__all__ = ["PodFailure", "SimulatedClaim", "SimulatedNode", "SimulatedPod", "Unschedulable"]

_MODULE_OF = {
    "PodFailure": "devlet.sim.objects",
    "SimulatedClaim": "devlet.testing.workloads",
    "SimulatedNode": "devlet.testing.node",
    "SimulatedPod": "devlet.testing.workloads",
    "Unschedulable": "devlet.sim.controlplane.scheduler",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
