"""A real Kubernetes and a real kernel for tests, soaks and benchmarks. docs/testing.md shows how to use it."""

from harness.agent import Agent
from harness.api import Api, ApiError
from harness.cluster import Cluster, start_cluster
from harness.guest import Guest, SerialAdapter, start_guest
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
    "Guest",
    "Install",
    "Namespace",
    "Node",
    "SerialAdapter",
    "Unavailable",
    "claim",
    "claim_template",
    "device_class",
    "first_available",
    "load_image",
    "pod",
    "request",
    "start_cluster",
    "start_guest",
    "tool",
    "wait_for",
]
