"""How the agent is placed on its node."""

from dataclasses import dataclass, field
from pathlib import Path

from devlet.config.entry import ApiChoice
from devlet.core.device_nodes import NodeTest, is_device_node
from devlet.core.timing import Timing

KUBELET_DIR = "/var/lib/kubelet"
# The kubelet's --root-dir does not move this one.
DEVICE_PLUGIN_DIR = "/var/lib/kubelet/device-plugins"
CDI_DIR = "/var/run/cdi"
NRI_SOCKET = "/var/run/nri/nri.sock"


def driver_dir(kubelet_dir: str, driver: str) -> str:
    """The host path of all that devlet keeps for a driver."""
    return f"{kubelet_dir}/plugins/{driver}"


def holds_dir(kubelet_dir: str) -> str:
    """The host path of the folder that all agents on a node share. No driver's name has an underscore."""
    return f"{kubelet_dir}/plugins/_devlet"


def data_dir(kubelet_dir: str, driver: str) -> str:
    """The part of that which is the driver's own."""
    return f"{driver_dir(kubelet_dir, driver)}/data"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The folders and the socket are host paths, as the kubelet knows them, found under `host_root`."""

    node_name: str
    api: ApiChoice | None = None
    kubeconfig: str | None = None
    kubelet_dir: str = KUBELET_DIR
    device_plugin_dir: str = DEVICE_PLUGIN_DIR
    cdi_dir: str = CDI_DIR
    nri_socket: str = NRI_SOCKET
    host_root: Path = Path("/")
    listen: tuple[str, int] | None = None
    listen_grpc: tuple[str, int] | None = None
    timing: Timing = field(default_factory=Timing)
    is_device_node: NodeTest = is_device_node
    """Which files the node's container runtime takes as device nodes."""
