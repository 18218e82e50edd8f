"""The options of `devlet run`, and where the agent keeps its files on the node.

A host path is a path as the kubelet and the container runtime see it. An agent in a pod finds the same file under its
host root. The commands that deploy or examine an agent use these paths too, so they are defined only here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from devlet.config.entry import ApiChoice
from devlet.core.device_nodes import NodeTest, is_device_node
from devlet.core.timing import Timing
from devlet.kubelet.containers import signal_container

KUBELET_DIR = "/var/lib/kubelet"
# The kubelet hard-codes this path: its --root-dir does not move it.
DEVICE_PLUGIN_DIR = "/var/lib/kubelet/device-plugins"
CDI_DIR = "/var/run/cdi"
NRI_SOCKET = "/var/run/nri/nri.sock"


def driver_dir(kubelet_dir: str, driver: str) -> str:
    """The host path of the folder with a driver's lock, sockets and record of allocations."""
    return f"{kubelet_dir}/plugins/{driver}"


def holds_dir(kubelet_dir: str) -> str:
    """The host path of the folder where all drivers on a node list the hardware that their pods hold.

    It cannot clash with a driver's folder, since a driver's name has no underscore.
    """
    return f"{kubelet_dir}/plugins/_devlet"


def data_dir(kubelet_dir: str, driver: str) -> str:
    """The host path of the folder that a driver's own code may write to, as `self.host.directory`."""
    return f"{driver_dir(kubelet_dir, driver)}/data"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The folders and the NRI socket are host paths, which the agent finds under `host_root`."""

    node_name: str
    installation: str | None = None
    """Agents that share this name hand their drivers over to each other, and keep the last good config."""
    revision: str = ""
    api: ApiChoice | None = None
    kubeconfig: str | None = None
    kubelet_dir: str = KUBELET_DIR
    device_plugin_dir: str = DEVICE_PLUGIN_DIR
    cdi_dir: str = CDI_DIR
    nri_socket: str = NRI_SOCKET
    device_plugin_cdi: bool = False
    no_host_shell: bool = False
    host_root: Path = Path("/")
    listen: tuple[str, int] | None = None
    listen_grpc: tuple[str, int] | None = None
    report_to: tuple[str, str] | None = None
    """The namespace and the installation's name under which the agent reports to the cluster view."""
    pod_name: str | None = None
    notify_socket: str | None = None
    """Where systemd listens for the end of the agent's start. This is not a host path."""
    timing: Timing = field(default_factory=Timing)
    is_device_node: NodeTest = is_device_node
    """Tells whether the container runtime accepts a file as a device node. The simulator replaces it."""
    signal_container: Callable[[str, int], bool] = signal_container
    """Sends a signal to the container with this ID. The simulator replaces it too."""
