"""The daemon that runs on each node of a ComputeDomain, as `devlet run --program daemon`.

It registers its address in a ComputeDomainMember, connects to the other nodes' daemons through the configured fabric,
and writes the lists of nodes and peers into a folder that the job's pods mount. In the same folder it tells the node's
agent what it is still waiting for, and the agent delays the job's pods until that is nothing.

To scale to hundreds of nodes, each daemon writes only its own member, about twice. The controller gathers the members
into the domain's status, and that one object is all that a daemon reads.
"""

import asyncio
import logging
import os
import random
import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import devlet
from devlet.drivers.computedomain.folder import CONTAINER_PATH, DomainFolder
from devlet.drivers.computedomain.imex import ImexFiles
from devlet.drivers.computedomain.loops import first_failure, wait_at_most, watch_domain
from devlet.drivers.computedomain.mesh import TcpMesh
from devlet.drivers.computedomain.names import KEY_FOLDER, MEMBER, Domain, Names, Object, first_few, nodes_of
from devlet.drivers.computedomain.settings import Settings
from devlet.drivers.computedomain.supervisor import Supervisor

log = logging.getLogger(__name__)

# A ready daemon stays registered as ready through a problem this short. Each new node is unreachable for a moment, and
# if every daemon reported that, the number of writes would grow with the square of the domain's size.
_GRACE_SECONDS = 5
# If the domain's status disagrees with what was registered for this long, the member is assumed lost and written again.
_LOST_SECONDS = 10
_RETRY_SECONDS = 2
_OPEN_FILES = 16384


class Fabric(Protocol):
    """Something that connects this node to the others. The daemon is ready when all of its fabrics are."""

    def update_nodes(self, nodes: Sequence[Object], expected: int, changed: bool) -> None:
        """Take the status's nodes and spec.numNodes. `changed` is true at first, and for any new rank or address."""

    def waiting_for(self) -> str | None: ...

    async def run(self) -> None: ...


@dataclass(frozen=True)
class DaemonIdentity:
    node: str
    address: str
    clique: str
    """The group of nodes that share this node's NVLink fabric. Empty if there is none."""
    pod_uid: str


class Member:
    """This node's membership of one domain. A fabric calls `changed` when its readiness changes."""

    def __init__(
        self, names: Names, kube: devlet.Kube, domain: Domain, identity: DaemonIdentity, folder: DomainFolder
    ) -> None:
        self._names = names
        self._kube = kube
        self._domain = domain
        self._identity = identity
        self._folder = folder
        self._latest: Object | None = None
        self._wake = asyncio.Event()
        self.changed = self._wake.set

    def _own_entry(self) -> Object:
        """This node's entry in the domain's status. Empty until that has this daemon's address."""
        own = (node for node in nodes_of(self._latest or {}) if node["name"] == self._identity.node)
        return next((node for node in own if node.get("ipAddress") == self._identity.address), {})

    def _waiting_for(self, fabrics: Sequence[Fabric]) -> str | None:
        if not (self._latest and self._own_entry()):
            return "its controller has not listed this node's daemon"
        nodes, expected = nodes_of(self._latest), self._latest["spec"].get("numNodes", 0)
        if (present := sum("ipAddress" in node for node in nodes)) < expected:
            absent = [node["name"] for node in nodes if "ipAddress" not in node]
            who = f"there is no daemon on {first_few(absent)}" if absent else "the others have no pod of the job"
            return f"{present} of its {expected} nodes have joined; {who}"
        return next(filter(None, (fabric.waiting_for() for fabric in fabrics)), None)

    async def _watch(self, fabrics: Sequence[Fabric]) -> None:
        is_first = True
        async for found in watch_domain(self._kube, self._names, self._domain):
            self._latest = found
            # The fabrics start once this daemon is listed. From then on they get every change, even an empty list,
            # because an address that stayed listed could be given to another domain's pod.
            if self._own_entry() or not is_first:
                nodes = nodes_of(self._latest or {})
                expected = self._latest["spec"].get("numNodes", 0) if self._latest else 0
                changed, is_first = self._folder.write_lists(nodes) or is_first, False
                for fabric in fabrics:
                    fabric.update_nodes(nodes, expected, changed)
            self._wake.set()

    async def _register(self, ready: bool) -> None:
        who, names, uid = self._identity, self._names, self._domain.uid
        name, labels = names.member(uid, who.node), {names.domain_label: uid}
        await self._kube.apply(
            {
                "apiVersion": names.api_version,
                "kind": MEMBER,
                "metadata": {"name": name, "namespace": self._kube.namespace, "labels": labels},
                "spec": {
                    "nodeName": who.node,
                    "ipAddress": who.address,
                    "cliqueID": who.clique,
                    "podUID": who.pod_uid,
                    "ready": ready,
                },
            }
        )

    async def _report(self, fabrics: Sequence[Fabric]) -> None:
        """Keep the folder and the ComputeDomainMember up to date with this daemon's readiness."""
        registered: bool | None = None
        problem, last_ready_at, last_agreed_at = None, 0.0, time.monotonic()
        while True:
            self._wake.clear()
            now, before, problem = time.monotonic(), problem, self._waiting_for(fabrics)
            self._folder.set_waiting_for(problem)
            if problem != before:
                log.info("%s", f"the domain is not ready: {problem}" if problem else "the domain is ready")
            last_ready_at = now if not (problem and before) else last_ready_at
            ready = not problem or (registered is True and now < last_ready_at + _GRACE_SECONDS)
            agrees = self._own_entry().get("status") == ("Ready" if ready else "NotReady")
            last_agreed_at = now if agrees or not self._latest else last_agreed_at
            if self._latest and (ready != registered or now > last_agreed_at + _LOST_SECONDS):
                try:
                    await self._register(ready)
                    registered, last_agreed_at = ready, time.monotonic()
                except devlet.KubeError as error:
                    log.warning("cannot register as a member: %s", error)
                    registered = None
                    await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1))
                continue
            await wait_at_most(self._wake, None if agrees and ready == (not problem) else 1)

    async def run(self, fabrics: Sequence[Fabric]) -> None:
        with self._folder.daemon_running():
            async with asyncio.TaskGroup() as tasks:
                for work in (self._watch(fabrics), self._report(fabrics), *(fabric.run() for fabric in fabrics)):
                    tasks.create_task(work)


def _required_variable(name: str) -> str:
    if not os.environ.get(name):
        raise devlet.Rejected(f"{name} is not set; a daemon runs only in the pod that the controller makes for it")
    return os.environ[name]


def _raise_open_files_limit() -> None:
    """The TCP mesh has two connections for each peer, and a runtime's soft limit may be as low as 1024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


async def run_daemon(driver: devlet.Driver[Any]) -> None:
    names, settings = Names(driver.name), driver.settings
    assert isinstance(settings, Settings)
    if not names.is_for_this_pod():
        return
    domain = Domain(*(_required_variable(f"COMPUTE_DOMAIN_{part}") for part in ("NAMESPACE", "NAME", "UID")))
    who = DaemonIdentity(
        driver.host.name,
        _required_variable("POD_IP"),
        os.environ.get("COMPUTE_DOMAIN_CLIQUE", ""),
        _required_variable("POD_UID"),
    )
    if driver.kube is None:
        raise devlet.Rejected("a daemon needs the API server; run it in a pod with a token")
    folder = DomainFolder(Path(CONTAINER_PATH))
    member = Member(names, driver.kube, domain, who, folder)
    fabrics: list[Fabric] = []
    if settings.fabric == "tcp":
        _raise_open_files_limit()
        key = Path(KEY_FOLDER, "key").read_bytes()
        mesh = TcpMesh(
            key=key, uid=domain.uid, node=who.node, address=who.address, port=settings.port, changed=member.changed
        )
        fabrics = [mesh, *([Supervisor(settings.daemon, member.changed)] if settings.daemon else [])]
    elif who.clique:  # a node without an NVLink fabric has nothing to join
        files = ImexFiles(folder.path, Path("/etc/hosts"), domain.uid, who.address, who.clique)
        fabrics = [Supervisor(settings.daemon or files.program, member.changed, files.write)]
    os.environ["COMPUTE_DOMAIN_NODES"] = str(folder.public / "nodes")  # for the supervised program
    with first_failure():
        await member.run(fabrics)
