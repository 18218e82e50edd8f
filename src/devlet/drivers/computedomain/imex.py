"""Support for NVIDIA IMEX, the service that lets GPUs on different nodes share memory over NVLink.

The agent uses the functions here to find the device nodes for a job's pods and for the daemon. The daemon uses
`ImexFiles` to write the config of `nvidia-imex`. A "clique" is a group of nodes on one NVLink fabric, and only nodes of
the same clique are peers. This module is tested against stand-ins, and has never run on real hardware.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import devlet
from devlet.drivers.computedomain.folder import replace_text
from devlet.drivers.computedomain.names import Object
from devlet.drivers.computedomain.settings import Program

CHANNELS = 2048
_CLIQUE_LABEL = "nvidia.com/gpu.clique"
_MANAGEMENT = "/proc/driver/nvidia/capabilities/fabric-imex-mgmt"
# IMEX reads its list of node names only when it starts, so the list begins with enough names for a full rack.
_NAMES_AT_LEAST = 18
# Marks the lines that the daemon has added to /etc/hosts.
_HOSTS_MARK = "# compute domain"


async def clique(kube: devlet.Kube, node: str) -> str:
    """The node's clique, from its label. Empty on a node with no NVLink fabric."""
    found = await kube.get("v1", "Node", node) or {}
    return str(found.get("metadata", {}).get("labels", {}).get(_CLIQUE_LABEL, ""))


def _read_number(host: devlet.Host, path: str, pattern: str, what: str) -> int:
    """Read a number from a file in /proc. Block devices are skipped, since their major numbers are separate."""
    try:
        text = host.path(path).read_text().partition("Block devices:")[0]
    except OSError:
        text = ""
    if not (found := re.search(pattern, text, re.MULTILINE)):
        raise devlet.NotYet(f"{path} does not give {what}; load an NVIDIA driver that supports IMEX")
    return int(found[1])


def _major(host: devlet.Host, name: str) -> int:
    return _read_number(host, "/proc/devices", rf"^ *(\d+) {name}$", name)


def channels(host: devlet.Host, all_channels: bool) -> list[devlet.DeviceNode]:
    major = _major(host, "nvidia-caps-imex-channels")
    return [
        devlet.DeviceNode(container_path=f"/dev/nvidia-caps-imex-channels/channel{minor}", major=major, minor=minor)
        for minor in range(CHANNELS if all_channels else 1)
    ]


def management(host: devlet.Host) -> devlet.DeviceNode:
    minor = _read_number(host, _MANAGEMENT, r"^DeviceFileMinor: *(\d+)$", "DeviceFileMinor")
    path = f"/dev/nvidia-caps/nvidia-cap{minor}"
    return devlet.DeviceNode(container_path=path, major=_major(host, "nvidia-caps"), minor=minor)


class ImexFiles:
    """Writes the config of nvidia-imex, its list of node names, and those names' addresses in /etc/hosts.

    The names contain the domain's UID, so that another domain's daemon at a reused address is not taken for a peer.
    """

    def __init__(self, folder: Path, hosts: Path, uid: str, address: str, clique: str) -> None:
        self._folder = folder
        self._hosts = hosts
        self._uid = uid
        self._address = address
        self._clique = clique
        self._count = _NAMES_AT_LEAST
        config = str(folder / "imexd.cfg")
        self.program = Program(
            ["nvidia-imex", "-c", config], "SIGUSR1", ["nvidia-imex-ctl", "-c", config, "-q"], "READY"
        )

    def _name(self, index: int) -> str:
        return f"domain-{self._uid}-{index:04}"

    def write(self, nodes: Sequence[Object], expected: int) -> bool:
        """Returns whether the list of names has changed, which needs a restart. New addresses need only a signal."""
        values = {
            "DAEMONIZE": 0,
            "LOG_FILE_NAME": "",
            "BIND_INTERFACE_IP": self._address,
            "SERVER_PORT": 50000,
            "IMEX_NODE_CONFIG_FILE": self._folder / "nodes.cfg",
            "IMEX_CMD_ENABLED": 1,
            "IMEX_CMD_BIND_INTERFACE_IP": "127.0.0.1",
            "IMEX_CMD_PORT": 50005,
        }
        replace_text(self._folder / "imexd.cfg", "".join(f"{name}={value}\n" for name, value in values.items()))
        peers = [node for node in nodes if node.get("cliqueID") == self._clique and node.get("ipAddress")]
        others = [line for line in self._hosts.read_text().splitlines() if not line.endswith(_HOSTS_MARK)]
        ours = [f"{node['ipAddress']} {self._name(node['index'])} {_HOSTS_MARK}" for node in peers]
        # /etc/hosts is a bind mount in a pod, so it cannot be replaced by a rename.
        self._hosts.write_text("".join(f"{line}\n" for line in (*others, *ours)))
        self._count = max(self._count, expected, *(node["index"] + 1 for node in peers))
        return replace_text(self._folder / "nodes.cfg", "".join(f"{self._name(n)}\n" for n in range(self._count)))
