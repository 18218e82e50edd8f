"""A real Kubernetes for tests, soaks and benchmarks. docs/testing.md shows how to use it."""

from harness.agent import Agent
from harness.api import Api, ApiError
from harness.cluster import Cluster, start_cluster
from harness.namespace import Namespace
from harness.node import Node
from harness.objects import IMAGE, claim, device_class, pod
from harness.script import Unavailable, tool
from harness.waiting import wait_for

__all__ = [
    "IMAGE",
    "Agent",
    "Api",
    "ApiError",
    "Cluster",
    "Namespace",
    "Node",
    "Unavailable",
    "claim",
    "device_class",
    "pod",
    "start_cluster",
    "tool",
    "wait_for",
]
