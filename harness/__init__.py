"""A real Kubernetes for tests, soaks and benchmarks. docs/testing.md shows how to use it."""

from harness.agent import Agent
from harness.api import Api, ApiError
from harness.cluster import Cluster, start_cluster
from harness.image import AGENT_IMAGE, load_image
from harness.install import Install
from harness.namespace import Namespace
from harness.node import Node
from harness.objects import IMAGE, claim, claim_template, device_class, first_available, pod, request
from harness.script import Unavailable, tool
from harness.waiting import wait_for

__all__ = [
    "AGENT_IMAGE",
    "IMAGE",
    "Agent",
    "Api",
    "ApiError",
    "Cluster",
    "Install",
    "Namespace",
    "Node",
    "Unavailable",
    "claim",
    "claim_template",
    "device_class",
    "first_available",
    "load_image",
    "pod",
    "request",
    "start_cluster",
    "tool",
    "wait_for",
]
