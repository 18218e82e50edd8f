"""The names and labels by which the agent, the controller and the daemons of compute domains find each other's objects.

The three programs never talk directly. They meet through objects in the cluster, so all three derive the same names
from the driver's name and the domain's UID. Running domains depend on these names, so their spelling must not change.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Object = dict[str, Any]

DOMAIN, MEMBER = "ComputeDomain", "ComputeDomainMember"
# The driver's two resources. A job's pod claims a channel, and a domain's daemon claims the other.
CHANNEL, DAEMON = "channel", "daemon"
# Where the Secret with the domain's key is mounted in the daemon's container.
KEY_FOLDER = "/etc/compute-domain"
DRIVER_VARIABLE = "COMPUTE_DOMAIN_DRIVER"


@dataclass(frozen=True)
class Domain:
    """Identifies a ComputeDomain. The UID tells it from an earlier one of the same name."""

    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, found: Object) -> "Domain":
        return cls(found["metadata"]["namespace"], found["metadata"]["name"], found["metadata"]["uid"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def is_live(self, found: Object | None) -> bool:
        """Whether `found` is this very domain, and is not being deleted."""
        return bool(found and found["metadata"]["uid"] == self.uid and not found["metadata"].get("deletionTimestamp"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Names:
    driver: str
    """The driver's name in the config, which is also the API group of its custom resources."""

    @property
    def api_version(self) -> str:
        return f"{self.driver}/v1"

    @property
    def domain_label(self) -> str:
        """The label on every object made for a domain, whose value is the domain's UID. Also the finalizer's name."""
        return f"{self.driver}/domain"

    @property
    def member_label(self) -> str:
        """The label on a node that is in any domain. A selector cannot match the per-domain labels by their prefix."""
        return f"{self.driver}/member"

    def node_label(self, uid: str) -> str:
        """The label on a node that is in this domain, which the domain's DaemonSet selects."""
        return f"{self.driver}/{uid}"

    def program(self, name: str) -> str:
        """The name of the service account, roles and workload of the controller or of the daemons."""
        slug = self.driver.replace(".", "-")
        return f"{slug if len(slug) <= 40 else f'{slug[:27]}-{_digest(self.driver)}'}-{name}"

    @staticmethod
    def daemon(uid: str) -> str:
        """The name of a domain's DaemonSet, of the daemons' claim template, and of the Secret with their key."""
        return f"domain-{uid}"

    @staticmethod
    def member(uid: str, node: str) -> str:
        """The name of the ComputeDomainMember that the domain's daemon on this node writes."""
        return f"{uid}-{_digest(node)}"

    def is_for_this_pod(self) -> bool:
        """A config may list this driver under several names, but a program's pod has the RBAC rights of only one."""
        return os.environ.get(DRIVER_VARIABLE, self.driver) == self.driver


def nodes_of(domain: Object) -> list[Object]:
    return list((domain.get("status") or {}).get("nodes") or ())


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def missing_nodes(domain: Object, nodes: Sequence[Object]) -> str | None:
    """Text that says which nodes the domain is waiting for. None if it has enough, and all are ready."""
    lacking = max(domain["spec"].get("numNodes", 0), 1) - len(nodes)
    unready = [node["name"] for node in nodes if node["status"] != "Ready"]
    parts = [f"{lacking} more of its nodes to get a pod"] * (lacking > 0) + [first_few(unready)] * bool(unready)
    return " and for ".join(parts) or None
