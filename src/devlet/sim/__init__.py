"""A simulated kubelet, container runtime, scheduler and API server, which the real agent talks to over real sockets.

This package is private. The public test kit in `devlet.testing`, `devlet check`, `devlet demo` and devlet's own tests
are built on it. `tests/node/test_fidelity.py` compares its behaviour with a real node's.
"""

from devlet.sim.agent import SHORT_TIMING
from devlet.sim.controlplane.scheduler import Unschedulable
from devlet.sim.machine import Machine
from devlet.sim.node import Node
from devlet.sim.objects import Container, Pod, PodFailure, Request, ResourceClaim
from devlet.sim.release import Release
from devlet.sim.waiting import until

__all__ = [
    "SHORT_TIMING",
    "Container",
    "Machine",
    "Node",
    "Pod",
    "PodFailure",
    "Release",
    "Request",
    "ResourceClaim",
    "Unschedulable",
    "until",
]
