"""The kubelet's record of how long its calls to plugins take."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from devlet.kubelet.server import RpcError


@dataclass(frozen=True)
class Call:
    """One finished call or stream."""

    driver: str
    """A DRA driver's name, or a device plugin's resource."""
    method: str
    code: str
    """The name of its gRPC status, such as OK or DEADLINE_EXCEEDED."""
    seconds: float


@contextlib.contextmanager
def timed(calls: list[Call], driver: str, method: str) -> Iterator[None]:
    began, code = time.monotonic(), "CANCELLED"
    try:
        yield
        code = "OK"
    except Exception as error:
        code = error.code if isinstance(error, RpcError) else "INTERNAL"
        raise
    finally:
        calls.append(Call(driver, method, code, time.monotonic() - began))
