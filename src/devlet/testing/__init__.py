"""Test a driver on a simulated node, where the real agent talks to a kubelet and an API server over real sockets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devlet.testing.agents import SHORT_TIMING as SHORT_TIMING
    from devlet.testing.kit.node import SimulatedNode
    from devlet.testing.kit.workloads import SimulatedClaim, SimulatedPod
    from devlet.testing.node import Node as Node
    from devlet.testing.pods import Container as Container
    from devlet.testing.pods import Pod as Pod
    from devlet.testing.pods import PodFailure
    from devlet.testing.requests import Request as Request
    from devlet.testing.scheduler import Unschedulable
    from devlet.testing.waiting import until as until

__all__ = ["PodFailure", "SimulatedClaim", "SimulatedNode", "SimulatedPod", "Unschedulable"]

# pytest imports this package in every project that has devlet installed, so each name is loaded at its first use.
_HOMES = {
    "PodFailure": "pods",
    "SimulatedClaim": "kit.workloads",
    "SimulatedNode": "kit.node",
    "SimulatedPod": "kit.workloads",
    "Unschedulable": "scheduler",
    # The rest is private, for devlet's own tests.
    "SHORT_TIMING": "agents",
    "Container": "pods",
    "Node": "node",
    "Pod": "pods",
    "Request": "requests",
    "ResourceClaim": "requests",
    "RunningAgent": "agents",
    "until": "waiting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
