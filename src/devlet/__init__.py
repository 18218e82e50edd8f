"""Make any hardware schedulable on Kubernetes. These names are the whole driver API."""

from devlet.model.allocation import Allocation, Claim, Sandbox
from devlet.model.device import Counter, Device, Skipped, Version
from devlet.model.driver import ClassOnly, Driver, Host
from devlet.model.edits import DeviceNode, Edits, Mount, OciHook
from devlet.model.errors import KubeError, NotYet, Rejected
from devlet.model.kube import Kube, Manifests

__all__ = [
    "Allocation",
    "Claim",
    "ClassOnly",
    "Counter",
    "Device",
    "DeviceNode",
    "Driver",
    "Edits",
    "Host",
    "Kube",
    "KubeError",
    "Manifests",
    "Mount",
    "NotYet",
    "OciHook",
    "Rejected",
    "Sandbox",
    "Skipped",
    "Version",
]
