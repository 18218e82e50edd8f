"""What an agent and a workstation tell each other through the API server, for the cluster view.

Each agent keeps one Lease in its namespace. A Lease needs no CRD, and nothing in Kubernetes acts on it. One annotation
has the agent's compressed report. A workstation adds an annotation for each request, such as a cordon. The agent
removes that annotation, carries the request out, and puts the answer in its next report.

A node may be compromised, so a report is untrusted. Only the Lease's name says which node wrote it, because an
admission policy checks the name. The two ends may be of different releases, so fields are only added, with defaults.
"""

import base64
import zlib
from typing import Literal, NamedTuple

import msgspec

from devlet.kube.api import Object, segment
from devlet.model.errors import Failure
from devlet.model.names import digest

INSTALL_LABEL = "devlet/report"
NODE_LABEL = "devlet/node"
REPORT_ANNOTATION = "devlet/report"
REQUEST_PREFIX = "devlet/request-"
NAME_SEPARATOR = ".node."
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}
# An object's annotations may have 256 KiB in all (TotalAnnotationSizeLimitB in k8s.io/apimachinery/pkg/api/validation).
# The rest is for requests.
PACKED_BYTES_LIMIT = 200 * 1024
UNPACKED_BYTES_LIMIT = 8 * 1024 * 1024


class Destination(NamedTuple):
    """Where the agents of one installation keep their reports."""

    namespace: str
    install: str

    def lease_name(self, node: str) -> str:
        return f"{self.install}{NAME_SEPARATOR}{node}"

    def lease_path(self, node: str) -> str:
        return f"{leases_path(self.namespace)}/{segment(self.lease_name(node))}"

    def labels(self, node: str) -> dict[str, str]:
        return {INSTALL_LABEL: self.install, NODE_LABEL: node_label(node)}


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{segment(namespace)}/leases"


def node_label(node: str) -> str:
    """A node's name may be too long for a label's value."""
    return digest(node)


class _Message(msgspec.Struct, rename="camel"):
    pass


class Pod(_Message):
    uid: str | None = None
    namespace: str | None = None
    name: str | None = None


class Holder(_Message):
    api: str
    state: str
    namespace: str | None = None
    claim: str | None = None
    pods: list[Pod] = []
    pod: str | None = None


class Cordon(_Message):
    driver: str
    device: str
    reason: str | None = None
    since: str | None = None


class Device(_Message):
    """The fields have the names and meanings that they have in `devlet status -o json`."""

    id: str
    resource: str
    state: str
    shares: int = 1
    reason: str | None = None
    withheld: str | None = None
    cordons: list[Cordon] = []
    held_elsewhere: str | None = None
    holders: list[Holder] = []


class Driver(_Message):
    name: str
    problems: list[str] = []
    devices: list[Device] = []
    omitted: int = 0
    """How many devices did not fit in the report."""
    serving: bool = False
    """False until the driver knows its devices and their holders. An empty list of devices then means nothing."""
    apis: list[str] = []


class Request(_Message):
    run: str
    """The agent process that is asked. A later one refuses, so that a forgotten request has no effect days later."""
    command: Literal["cordon", "uncordon"]
    driver: str
    device: str
    reason: str | None = None
    draining: bool = False


class Answer(_Message):
    changed: bool = False
    warning: str | None = None
    error: str | None = None


class Report(_Message):
    run: str
    """A random ID of the agent's process."""
    pod: str | None = None
    """The agent's pod, if it belongs to the DaemonSet of `devlet manifests`."""
    stopped: bool = False
    drivers: list[Driver] = []
    answers: dict[str, Answer] = {}
    """The latest few, by the name of the request's annotation."""


def _halved(driver: Driver) -> Driver:
    """Keep the half of the devices that matters more. `devlet drain` needs the cordoned ones."""
    ranked = sorted(driver.devices, key=lambda device: (not device.cordons, device.state == "free"))
    kept = ranked[: len(ranked) // 2]
    return msgspec.structs.replace(driver, devices=kept, omitted=driver.omitted + len(ranked) - len(kept))


def pack(report: Report) -> str:
    """The annotation's text. If the report is too large, the driver with the most devices loses some."""
    while True:
        plain = msgspec.json.encode(report)
        packed = base64.b64encode(zlib.compress(plain)).decode()
        if len(packed) <= PACKED_BYTES_LIMIT and len(plain) <= UNPACKED_BYTES_LIMIT:
            return packed
        largest = max(report.drivers, key=lambda driver: len(driver.devices), default=None)
        if not largest or not largest.devices:
            raise Failure("the report is too large even without its devices")
        drivers = [_halved(driver) if driver is largest else driver for driver in report.drivers]
        report = msgspec.structs.replace(report, drivers=drivers)


def annotations_of(lease: Object) -> dict[str, str]:
    return lease["metadata"].get("annotations") or {}


def unpack(lease: Object) -> Report:
    """Raises `Failure` if the Lease has no valid report."""
    try:
        inflater = zlib.decompressobj()
        packed = base64.b64decode(annotations_of(lease).get(REPORT_ANNOTATION, ""))
        plain = inflater.decompress(packed, UNPACKED_BYTES_LIMIT + 1)
        if len(plain) > UNPACKED_BYTES_LIMIT:
            raise ValueError(f"it has over {UNPACKED_BYTES_LIMIT} bytes")
        return msgspec.json.decode(plain, type=Report)
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise Failure(f"its report cannot be read ({error!s:.200})") from None
