"""A simulated Kubernetes node and cluster, to which the real agent talks over real sockets.

`Node` puts the parts together: `controlplane` is the API server and the scheduler, `kubelet` is the kubelet, `runtime`
is the container runtime, and `machine` is the host's file system. No container runs. The simulator only records what
each one would have been given.

This package is private. The public test kit in `devlet.testing`, `devlet check`, `devlet demo` and devlet's own tests
are built on it. tests/node/test_fidelity.py compares its behaviour with a real node's.

The simulator uses the agent's gRPC transport. It has its own code for everything that judges the agent's output (slice
validation, quantities, CDI parsing, HTTP and NRI), so that a mistake on one side is caught by the other. Paths in
comments such as pkg/kubelet/cm/dra/manager.go are in the Kubernetes repository, unless they name another project.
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
