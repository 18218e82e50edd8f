"""The way to the API server, opened only when something needs it."""

import asyncio
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from devlet.model.errors import Failure, KubeError
from devlet.platform.tasks import in_thread

if TYPE_CHECKING:
    from devlet.kube.client import Client
    from devlet.kube.credentials import Credentials

Object = dict[str, Any]

POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# The range of a watch's length, so that nodes do not renew theirs in step.
WATCH_SECONDS = (300, 600)
# What the API server has lost or missed is due within 10 s of its return.
SLOWEST_RETRY_SECONDS = 8
NO_CREDENTIALS = "there are no credentials for the API server; pass --kubeconfig, or run in a pod with a token"


class ApiError(Failure, KubeError):
    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500


def segment(name: str) -> str:
    """`name` as one step of a URL's path."""
    return quote(name, safe="") if name.strip(".") else name.replace(".", "%2E")


class Access:
    def __init__(self, kubeconfig: str | None, node_name: str) -> None:
        self._kubeconfig = kubeconfig
        self._client: Client | None = None
        self._opening = asyncio.Lock()
        self.node_name = node_name
        self.node_path = f"/api/v1/nodes/{segment(node_name)}"
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and (POD_ACCOUNT / "token").exists()
        self.has_credentials = bool(kubeconfig) or in_pod

    @functools.cached_property
    def _credentials(self) -> "Credentials":
        from devlet.kube.credentials import Credentials

        return Credentials(self._kubeconfig)

    def _open(self) -> "Client":
        from devlet.kube.client import Client

        return Client(self._credentials)

    @property
    def namespace(self) -> str:
        return self._credentials.namespace

    async def client(self) -> "Client":
        if not self.has_credentials:
            raise Failure(NO_CREDENTIALS)
        async with self._opening:
            if self._client is None:
                self._client = await in_thread(self._open)
        return self._client

    async def node(self) -> Object:
        return await (await self.client()).request("GET", self.node_path)

    async def aclose(self) -> None:
        if self._client is not None:
            await self._client.close()
