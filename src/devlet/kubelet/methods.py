"""The gRPC methods that the kubelet and its plugins call on each other, each with its path and message types.

They take the place of generated stubs: the client and the server both take a `Method`, so a call is type-checked at
both ends. The paths must match the definitions under pkg/apis in k8s.io/kubelet exactly.
"""

from typing import Generic, TypeVar

import msgspec
from google.protobuf.message import Message

from devlet.kubelet.proto import deviceplugin_pb2 as dp
from devlet.kubelet.proto import dra_pb2 as dra
from devlet.kubelet.proto import drahealth_pb2 as drahealth
from devlet.kubelet.proto import health_pb2 as health
from devlet.kubelet.proto import podresources_pb2 as pods
from devlet.kubelet.proto import registration_pb2 as registration

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)


class Method(msgspec.Struct, Generic[Request, Reply], frozen=True):
    path: str
    request: type[Request]
    reply: type[Reply]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


# The kubelet's plugin watcher calls these on a socket in plugins_registry. DRA drivers register in this way.
GET_INFO = Method("/pluginregistration.Registration/GetInfo", registration.InfoRequest, registration.PluginInfo)
NOTIFY_REGISTRATION = Method(
    "/pluginregistration.Registration/NotifyRegistrationStatus",
    registration.RegistrationStatus,
    registration.RegistrationStatusResponse,
)

# The Device Plugin API. The kubelet serves Register, and the plugin serves the rest.
REGISTER = Method("/v1beta1.Registration/Register", dp.RegisterRequest, dp.Empty)
GET_OPTIONS = Method("/v1beta1.DevicePlugin/GetDevicePluginOptions", dp.Empty, dp.DevicePluginOptions)
LIST_AND_WATCH = Method("/v1beta1.DevicePlugin/ListAndWatch", dp.Empty, dp.ListAndWatchResponse)
GET_PREFERRED = Method(
    "/v1beta1.DevicePlugin/GetPreferredAllocation", dp.PreferredAllocationRequest, dp.PreferredAllocationResponse
)
ALLOCATE = Method("/v1beta1.DevicePlugin/Allocate", dp.AllocateRequest, dp.AllocateResponse)
PRE_START = Method("/v1beta1.DevicePlugin/PreStartContainer", dp.PreStartContainerRequest, dp.PreStartContainerResponse)

# The kubelet's pod-resources service.
LIST_PODS = Method("/v1.PodResourcesLister/List", pods.ListPodResourcesRequest, pods.ListPodResourcesResponse)
GET_POD = Method("/v1.PodResourcesLister/Get", pods.GetPodResourcesRequest, pods.GetPodResourcesResponse)

# gRPC's standard health service.
CHECK_HEALTH = Method("/grpc.health.v1.Health/Check", health.HealthCheckRequest, health.HealthCheckResponse)
WATCH_HEALTH = Method("/grpc.health.v1.Health/Watch", health.HealthCheckRequest, health.HealthCheckResponse)

# DRA has one set of messages under three service names. Each key is the version that a plugin advertises for one.
# From 1.34 the kubelet takes the first advertised version that it knows, so the order matters.
_DRA_SERVICES = {
    "v1.DRAPlugin": "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
    "v1beta1.DRAPlugin": "k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin",
    "1.0.0": "v1alpha3.Node",
}
PREPARE = {
    version: Method(
        f"/{service}/NodePrepareResources", dra.NodePrepareResourcesRequest, dra.NodePrepareResourcesResponse
    )
    for version, service in _DRA_SERVICES.items()
}
UNPREPARE = {
    version: Method(
        f"/{service}/NodeUnprepareResources", dra.NodeUnprepareResourcesRequest, dra.NodeUnprepareResourcesResponse
    )
    for version, service in _DRA_SERVICES.items()
}
# The health of DRA devices. Here a plugin advertises the service's own name.
WATCH_RESOURCES = {
    service: Method(
        f"/{service}/NodeWatchResources", drahealth.NodeWatchResourcesRequest, drahealth.NodeWatchResourcesResponse
    )
    for service in ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
}
