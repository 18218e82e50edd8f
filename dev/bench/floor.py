"""The smallest possible DRA plugin, as a baseline for devlet's times. It fetches the claim and writes a CDI file.

Run it as `python -m dev.bench.floor DRIVER`.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from lightkube import AsyncClient
from lightkube.generic_resource import create_namespaced_resource

from devlet.kubelet import methods
from devlet.kubelet.proto import dra_pb2 as dra
from devlet.kubelet.proto import registration_pb2 as registration

VERSION = "v1.DRAPlugin"
_CLAIM = create_namespaced_resource("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims")


def _handler(method: methods.Method[Any, Any], answer: Callable[[Any], Awaitable[Any]]) -> tuple[str, Handler]:
    async def handle(stream: Any) -> None:
        await stream.send_message(await answer(await stream.recv_message()))

    return method.path, Handler(handle, Cardinality.UNARY_UNARY, method.request, method.reply)


class Floor:
    def __init__(self, driver: str) -> None:
        self.driver = driver
        self.socket = f"/var/lib/kubelet/plugins_registry/{driver}.sock"
        self.client = AsyncClient()
        self.folder = Path("/var/run/cdi")

    def __mapping__(self) -> dict[str, Handler]:
        return dict(
            [
                _handler(methods.GET_INFO, self.info),
                _handler(methods.NOTIFY_REGISTRATION, self.notified),
                _handler(methods.PREPARE[VERSION], self.prepare),
                _handler(methods.UNPREPARE[VERSION], self.unprepare),
            ]
        )

    async def info(self, _: object) -> registration.PluginInfo:
        return registration.PluginInfo(
            type="DRAPlugin", name=self.driver, endpoint=self.socket, supported_versions=[VERSION]
        )

    async def notified(self, _: object) -> registration.RegistrationStatusResponse:
        return registration.RegistrationStatusResponse()

    async def prepare(self, request: dra.NodePrepareResourcesRequest) -> dra.NodePrepareResourcesResponse:
        response, kind = dra.NodePrepareResourcesResponse(), f"{self.driver}/claim"
        for claim in request.claims:
            found = await self.client.get(_CLAIM, claim.name, namespace=claim.namespace)
            (result,) = found["status"]["allocation"]["devices"]["results"]
            device = {"name": claim.uid, "containerEdits": {"env": [f"DEVICE={result['device']}"]}}
            temporary = self.folder / f"{claim.uid}.tmp"
            temporary.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": [device]}))
            temporary.replace(temporary.with_suffix(".json"))
            response.claims[claim.uid].devices.add(
                request_names=[result["request"]],
                pool_name=result["pool"],
                device_name=result["device"],
                cdi_device_ids=[f"{kind}={claim.uid}"],
            )
        return response

    async def unprepare(self, request: dra.NodeUnprepareResourcesRequest) -> dra.NodeUnprepareResourcesResponse:
        for claim in request.claims:
            (self.folder / f"{claim.uid}.json").unlink(missing_ok=True)
        done = {claim.uid: dra.NodeUnprepareResourceResponse() for claim in request.claims}
        return dra.NodeUnprepareResourcesResponse(claims=done)


async def main(driver: str) -> None:
    floor = Floor(driver)
    floor.folder.mkdir(exist_ok=True)
    server = Server([floor])
    await server.start(path=floor.socket)
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
