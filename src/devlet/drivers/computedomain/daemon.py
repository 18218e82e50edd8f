"""`devlet run --program daemon`: puts a member and its fabric together from the pod's variables."""

import os
import resource
from pathlib import Path
from typing import Any

import devlet
from devlet.drivers.computedomain.failure import first_failure
from devlet.drivers.computedomain.folder import INSIDE, Folder
from devlet.drivers.computedomain.imex import ImexFiles
from devlet.drivers.computedomain.member import Fabric, Identity, Member
from devlet.drivers.computedomain.mesh import Mesh
from devlet.drivers.computedomain.names import KEY_FOLDER, Domain, Names
from devlet.drivers.computedomain.settings import Settings
from devlet.drivers.computedomain.supervisor import Supervisor

_DESCRIPTORS = 16384


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise devlet.Rejected(f"{name} is not set; a daemon runs only in the pod that the controller makes for it")
    return os.environ[name]


def _allow_connections() -> None:
    """The mesh has two for each peer, and a runtime's soft limit may be 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


async def run_daemon(driver: devlet.Driver[Any]) -> None:
    names, settings = Names(driver.name), driver.settings
    assert isinstance(settings, Settings)
    if not names.is_meant():
        return
    domain = Domain(*(_variable(f"COMPUTE_DOMAIN_{part}") for part in ("NAMESPACE", "NAME", "UID")))
    who = Identity(
        driver.host.name, _variable("POD_IP"), os.environ.get("COMPUTE_DOMAIN_CLIQUE", ""), _variable("POD_UID")
    )
    if driver.kube is None:
        raise devlet.Rejected("a daemon needs the API server; run it in a pod with a token")
    folder = Folder(Path(INSIDE))
    member = Member(names, driver.kube, domain, who, folder)
    fabrics: list[Fabric] = []
    if settings.fabric == "tcp":
        _allow_connections()
        key = Path(KEY_FOLDER, "key").read_bytes()
        mesh = Mesh(
            key=key, uid=domain.uid, node=who.node, address=who.address, port=settings.port, changed=member.changed
        )
        fabrics = [mesh, *([Supervisor(settings.daemon, member.changed)] if settings.daemon else [])]
    elif who.clique:  # a node with no fabric has nothing to join
        files = ImexFiles(folder.path, Path("/etc/hosts"), domain.uid, who.address, who.clique)
        fabrics = [Supervisor(settings.daemon or files.program, member.changed, files.write)]
    os.environ["COMPUTE_DOMAIN_NODES"] = str(folder.public / "nodes")  # for the supervised program
    with first_failure():
        await member.run(fabrics)
