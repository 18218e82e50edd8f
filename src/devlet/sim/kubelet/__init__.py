"""The simulated kubelet, and the log of calls to plugins that its parts share.

`pod_sync` puts the parts together and starts and stops pods. `device_plugins` and `device_manager` are the kubelet's
side of the Device Plugin API, and `plugin_watcher` and `dra_manager` are its side of DRA. The parts keep the behaviour
that makes a real kubelet hard on a plugin, including known bugs, and say in which releases each occurs.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from devlet.kubelet.server import RpcError


@dataclass(frozen=True)
class Call:
    """One finished call to a plugin, or one finished stream."""

    driver: str
    """A DRA driver's name, or a device plugin's resource."""
    method: str
    code: str
    """The name of its gRPC status, such as OK or DEADLINE_EXCEEDED."""
    seconds: float


@contextlib.contextmanager
def timed(calls: list[Call], driver: str, method: str) -> Iterator[None]:
    """Append a `Call` to `calls` when the block ends, however it ends."""
    began, code = time.monotonic(), "CANCELLED"
    try:
        yield
        code = "OK"
    except Exception as error:
        code = error.code if isinstance(error, RpcError) else "INTERNAL"
        raise
    finally:
        calls.append(Call(driver, method, code, time.monotonic() - began))
