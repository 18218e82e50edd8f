"""The public test kit: run a driver in the real agent, against a simulated kubelet and API server.

It is a blocking layer on the private simulator, `devlet.sim`. It adds a clock that skips waits, a check for leaks, and
errors that say how to fix a wrong set-up. docs/test-kit.md describes every name that is exported here.

pytest imports this package in every project that has devlet installed, so each name is loaded only at its first use.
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
