"""The agent's handle on the API server, which loads the credentials and the HTTP client on first use.

An agent that serves only the Device Plugin API may never make a request, and may have no credentials at all. It must
not pay the memory of the HTTP client and of TLS, so this module imports them only inside the methods that need them.
"""

import asyncio
import functools
import os
from typing import TYPE_CHECKING

from devlet.kube.api import POD_ACCOUNT, Object, segment
from devlet.model.errors import Failure
from devlet.platform.tasks import in_thread

if TYPE_CHECKING:
    from devlet.kube.client import Client
    from devlet.kube.credentials import Credentials

NO_CREDENTIALS = "there are no credentials for the API server; pass --kubeconfig, or run in a pod with a token"


class Access:
    """One is shared by the whole process. With no `kubeconfig`, it uses the pod's service account."""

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
        """The namespace of this pod, or of the kubeconfig's current context."""
        return self._credentials.namespace

    async def client(self) -> "Client":
        """Raises `Failure` if there are no credentials, and `ConfigError` if they cannot be loaded."""
        if not self.has_credentials:
            raise Failure(NO_CREDENTIALS)
        async with self._opening:
            if self._client is None:
                # The imports and the loading of certificates would block the event loop.
                self._client = await in_thread(self._open)
        return self._client

    async def node(self) -> Object:
        return await (await self.client()).request("GET", self.node_path)

    async def aclose(self) -> None:
        if self._client is not None:
            await self._client.close()
