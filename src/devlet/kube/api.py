"""The types and limits that all code which talks to the API server shares.

This module does not import the HTTP client. Code that may never make a request, such as the Device Plugin API's, can
therefore import it at no cost in memory.
"""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from devlet.model.errors import Failure, KubeError

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as decoded from JSON."""

# Where the kubelet mounts the token, namespace and CA certificate of a pod's service account.
POD_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Each watch lasts a random time in this range, so that the nodes do not all renew their watches at once. A watch that
# does not end on time has stalled, which is thus noticed within a minute. Bookmarks cannot show that so soon: they are
# over a minute apart, and optional (defaultBookmarkFrequency in k8s.io/apiserver/pkg/storage/cacher). A renewal uses
# the same connection and lists nothing.
WATCH_SECONDS = (48, 54)
# The API server may queue a request for 15 s, and then gives a write 34 s, in which admission webhooks run
# (requestTimeoutUpperBound in k8s.io/apiserver/pkg/endpoints/handlers). It abandons a write whose client has hung up.
SLOW_REQUEST_SECONDS = 55
# The longest pause between retries. The agent promises to catch up within 10 s of the API server's return.
SLOWEST_RETRY_SECONDS = 8
TOO_LARGE = 413


class ApiError(Failure, KubeError):
    """A failed request. `status` is 0 if there was no answer, and `retry_after` is the pause that the server asked."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_outage(self) -> bool:
        """True if the server was unreachable, overloaded or broken. False if it refused this particular request."""
        return self.status in (0, 408, 429) or self.status >= 500

    @property
    def transient(self) -> bool:
        """True if the same request may succeed later. That includes a 401, as the kubelet replaces expired tokens."""
        return self.is_outage or self.status == 401


def segment(name: str) -> str:
    """Escape `name` so that it is exactly one segment of a URL's path, even if it is `..` or has a slash."""
    return quote(name, safe="") if name.strip(".") else name.replace(".", "%2E")
