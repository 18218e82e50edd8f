"""A simulated kubelet and API server, which the real agent talks to over real sockets. Not public yet."""

from devlet.testing.agents import SHORT_TIMING, RunningAgent
from devlet.testing.node import Node
from devlet.testing.pods import Container, Pod, PodFailure
from devlet.testing.requests import Request, ResourceClaim
from devlet.testing.scheduler import Unschedulable
from devlet.testing.waiting import until

__all__ = [
    "SHORT_TIMING",
    "Container",
    "Node",
    "Pod",
    "PodFailure",
    "Request",
    "ResourceClaim",
    "RunningAgent",
    "Unschedulable",
    "until",
]
