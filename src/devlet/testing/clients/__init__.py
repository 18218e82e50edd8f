"""The kubelet's side of its plugin protocols, for a plugin in any language. The simulated node shares this code."""

from devlet.kubelet.server import RpcError
from devlet.sim.calls import Call
from devlet.testing.clients.deviceplugins import ContainerAnswer, DevicePluginClient
from devlet.testing.clients.dra import ClaimAnswer, DraClient, PreparedDevice
from devlet.testing.clients.kubelet import KubeletClients

__all__ = [
    "Call",
    "ClaimAnswer",
    "ContainerAnswer",
    "DevicePluginClient",
    "DraClient",
    "KubeletClients",
    "PreparedDevice",
    "RpcError",
]
