"""The names by which the agent, the controller and the daemons find each other's objects."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Object = dict[str, Any]

DOMAIN, MEMBER = "ComputeDomain", "ComputeDomainMember"
CHANNEL, DAEMON = "channel", "daemon"
# In the daemon's container.
KEY_FOLDER = "/etc/compute-domain"
DRIVER_VARIABLE = "COMPUTE_DOMAIN_DRIVER"


@dataclass(frozen=True)
class Domain:
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, found: Object) -> "Domain":
        return cls(found["metadata"]["namespace"], found["metadata"]["name"], found["metadata"]["uid"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    def is_live(self, found: Object | None) -> bool:
        return bool(found and found["metadata"]["uid"] == self.uid and not found["metadata"].get("deletionTimestamp"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Names:
    driver: str

    @property
    def api_version(self) -> str:
        return f"{self.driver}/v1"

    @property
    def domain_label(self) -> str:
        """On all that is made for a domain, with its UID. It is also the domain's finalizer."""
        return f"{self.driver}/domain"

    @property
    def member_label(self) -> str:
        """On a node that is in any domain: no selector can ask for a label by its prefix."""
        return f"{self.driver}/member"

    def node_label(self, uid: str) -> str:
        return f"{self.driver}/{uid}"

    def program(self, name: str) -> str:
        """Of a program's account, roles and workload."""
        slug = self.driver.replace(".", "-")
        return f"{slug if len(slug) <= 40 else f'{slug[:27]}-{_digest(self.driver)}'}-{name}"

    @staticmethod
    def daemon(uid: str) -> str:
        """Of a domain's DaemonSet, and of its template and key."""
        return f"domain-{uid}"

    @staticmethod
    def member(uid: str, node: str) -> str:
        return f"{uid}-{_digest(node)}"

    def is_meant(self) -> bool:
        """A program starts for every entry of this type in the config, but its pod has the rights of one."""
        return os.environ.get(DRIVER_VARIABLE, self.driver) == self.driver


def nodes_of(domain: Object) -> list[Object]:
    return list((domain.get("status") or {}).get("nodes") or ())


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def absentees(domain: Object, nodes: Sequence[Object]) -> str | None:
    """Who keeps the whole domain from being ready."""
    lacking = max(domain["spec"].get("numNodes", 0), 1) - len(nodes)
    unready = [node["name"] for node in nodes if node["status"] != "Ready"]
    parts = [f"{lacking} more of its nodes to get a pod"] * (lacking > 0) + [some(unready)] * bool(unready)
    return " and for ".join(parts) or None
