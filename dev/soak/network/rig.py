"""Sets up a macvlan network on a node, builds pods that claim it, and lists what such pods have on the node.

The first thing that each container does is to write to a shared journal whether its interface is up and has an address.
"""

import contextlib
import ipaddress
import json
import re
import sqlite3
from pathlib import Path

from dev import harness
from dev.harness.api import Object
from dev.harness.objects import IDLE
from dev.soak.network.plan import TEMPLATE, Pod

DRIVER = "net.example.com"
_PARENT = "soak0"
_SUBNET = ipaddress.ip_network("198.19.0.0/24")
_SHARED = "/var/lib/soak"
_PERMANENT_FILES = re.compile(r"owner\.lock|ledger\.db.*")
_NOTE_INTERFACE = 'echo "$HOSTNAME" $(ip -o -4 address show dev net1 up 2>/dev/null) >>/shared/journal'


def cni_path(node: harness.Node) -> str:
    """Where the node's own CNI plugins are."""
    return str(re.findall(r'bin_dir = "(.*)"', (node.logs.parent / "containerd.toml").read_text())[0])


class Rig:
    def __init__(self, cluster: harness.Cluster) -> None:
        self._node = node = cluster.node
        self._folder = node.path(f"/var/lib/kubelet/plugins/{DRIVER}")
        self.journal = node.path(f"{_SHARED}/journal")
        self.journal.parent.mkdir()
        self.journal.touch()
        node.run("ip", "link", "add", _PARENT, "up", "type", "veth", "peer", "name", f"{_PARENT}-peer")
        node.run("ip", "link", "set", f"{_PARENT}-peer", "up")
        plugin = {"type": "macvlan", "master": _PARENT, "ipam": {"type": "host-local", "subnet": str(_SUBNET)}}
        network = {"shares": 64, "config": {"cniVersion": "1.0.0", "name": "soak", "plugins": [plugin]}}
        entry = {"type": "network", "name": DRIVER, "cniPath": [cni_path(node)], "networks": {"soak": network}}
        self.config = cluster.logs / "devlet.yaml"
        self.config.write_text(json.dumps({"drivers": [entry]}))

    def pod(self, planned: Pod) -> Object:
        """The restart policy is OnFailure, so the kubelet repeats a start that a restart of containerd has cut off."""
        claims = {"templates" if planned.claim == TEMPLATE else "claims": [planned.claim]} if planned.claim else {}
        script = _NOTE_INTERFACE if planned.ending == "finishes" else f"{_NOTE_INTERFACE}; {IDLE}"
        volumes = [{"name": "shared", "hostPath": {"path": _SHARED}}]
        body = harness.pod(
            planned.name,
            claims=claims.get("claims", ()),
            templates=claims.get("templates", ()),
            script=script,
            restartPolicy="OnFailure",
            volumes=volumes,
        )
        [main] = body["spec"]["containers"]
        main["volumeMounts"] = [{"name": "shared", "mountPath": "/shared"}]
        if planned.has_init:
            body["spec"]["initContainers"] = [{**main, "name": "init", "command": ["sh", "-c", _NOTE_INTERFACE]}]
        return body

    def starts(self) -> list[tuple[str, bool]]:
        """For each start of a container: its pod, and whether it found net1 up with an address of the network."""
        lines = (line.partition(" ") for line in self.journal.read_text().split("\n")[:-1])
        return [
            (pod, any(ipaddress.ip_address(each) in _SUBNET for each in re.findall(r"inet ([\d.]+)", seen)))
            for pod, _, seen in lines
        ]

    def _links(self) -> list[str]:
        """The kernel refuses a passthru macvlan while the parent has any other, in whichever namespace."""
        try:
            self._node.run("ip", "link", "add", "probe0", "link", _PARENT, "type", "macvlan", "mode", "passthru")
        except RuntimeError:
            return [f"a macvlan on {_PARENT}"]
        self._node.run("ip", "link", "delete", "probe0")
        return []

    def _records(self) -> list[str]:
        # SQLite would resolve the path out of the node's root, so it gets a copy.
        copy = self.config.with_name("ledger.db")
        for suffix in ("", "-wal", "-shm"):
            Path(f"{copy}{suffix}").unlink(missing_ok=True)
        for suffix in ("-wal", ""):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{copy}{suffix}").write_bytes((self._folder / f"ledger.db{suffix}").read_bytes())
        with contextlib.closing(sqlite3.connect(copy)) as ledger:
            return [str(id) for (id,) in ledger.execute("SELECT id FROM allocations")]

    def traces(self) -> dict[str, list[str]]:
        """Everything that exists on the node because of pods on the network, by kind."""

        def names(folder: Path, pattern: str = "*") -> list[str]:
            return sorted(str(path.relative_to(folder)) for path in folder.glob(pattern))

        files = [
            path for path in self._folder.rglob("*") if path.is_file() and not _PERMANENT_FILES.fullmatch(path.name)
        ]
        return {
            "leases": names(self._node.path("/var/lib/cni/networks/soak"), "[0-9]*"),
            "links": self._links(),
            "markers": names(self._folder / "attached", "*/*") or names(self._folder / "attached"),
            "CDI files": names(self._node.path("/run/cdi")),
            "ledger records": self._records(),
            "name reservations": names(self._node.path("/run/devlet/network")),
            "other files": [path.name for path in files if not path.is_relative_to(self._folder / "attached")],
        }
