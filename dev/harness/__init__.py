"""A real Kubernetes and a real kernel for tests, soaks and benchmarks. docs/testing.md shows how to use it."""

from dev.harness.agent import Agent
from dev.harness.api import Api, ApiError
from dev.harness.cluster import Cluster, start_cluster
from dev.harness.guest import Guest, SerialAdapter, start_guest
from dev.harness.image import AGENT_IMAGE, BAD_IMAGE, load_bad_image, load_image, load_patched_image
from dev.harness.install import Install
from dev.harness.namespace import Namespace
from dev.harness.node import Node
from dev.harness.objects import IMAGE, claim, claim_template, device_class, first_available, pod, request
from dev.harness.script import Unavailable, go_folder, tool
from dev.harness.waiting import wait_for

__all__ = [
    "AGENT_IMAGE",
    "BAD_IMAGE",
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
    "go_folder",
    "load_bad_image",
    "load_image",
    "load_patched_image",
    "pod",
    "request",
    "start_cluster",
    "start_guest",
    "tool",
    "wait_for",
]
