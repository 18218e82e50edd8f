"""The leading controller's gauges. No label takes its value from a domain."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence

from prometheus_client import Gauge

from devlet.drivers.computedomain.names import DOMAIN, Object, nodes_of

_LABELS = ("driver", "status")
_DOMAINS = Gauge("devlet_compute_domains", "Compute domains by status.", _LABELS)
_MEMBERS = Gauge("devlet_compute_domain_members", "The nodes of all compute domains, by status.", _LABELS)


def _domain_status(domain: Object) -> str:
    if domain["metadata"].get("deletionTimestamp"):
        return "Terminating"
    return str((domain.get("status") or {}).get("status", "NotReady"))


async def export(driver: str, seen: Mapping[str, Sequence[Object]]) -> None:
    """Until it is cancelled, so that a sum over all controllers counts each domain once."""

    def domains() -> list[str]:
        return [_domain_status(domain) for domain in seen.get(DOMAIN, ())]

    def members() -> list[str]:
        return [node["status"] for domain in seen.get(DOMAIN, ()) for node in nodes_of(domain)]

    with contextlib.ExitStack() as stack:

        def count(gauge: Gauge, statuses: Callable[[], list[str]], status: str) -> None:
            gauge.labels(driver, status).set_function(lambda: statuses().count(status))
            stack.callback(gauge.remove, driver, status)

        for status in ("Ready", "NotReady"):
            count(_DOMAINS, domains, status)
            count(_MEMBERS, members, status)
        count(_DOMAINS, domains, "Terminating")
        await asyncio.Event().wait()
