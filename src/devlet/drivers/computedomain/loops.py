"""What the long-running loops of the agent, the controller and the daemons share: watching, waiting and failing.

Each of the three runs its loops in a task group, and wakes them with an event when a watch reports a change. A watch
that lacks a permission ends the whole group, so that the mistake is seen. A refused token does not.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Set
from typing import Any, TypeVar

import devlet
from devlet.drivers.computedomain.names import DOMAIN, Domain, Names, Object

log = logging.getLogger(__name__)
Key = TypeVar("Key")

_UNAUTHORIZED_RETRY_SECONDS = 5


async def watch(
    kube: devlet.Kube, api_version: str, kind: str, namespace: str | None, **selectors: str
) -> AsyncIterator[list[Object]]:
    """Like `Kube.watch`, but it waits out a 401. Ending a daemon for that would restart the fabric of a running job."""
    while True:
        try:
            async for found in kube.watch(api_version, kind, namespace, **selectors):
                yield found
        except devlet.KubeError as error:
            if error.status != 401:
                raise
            log.warning("cannot watch %s objects until the API server accepts the token: %s", kind, error)
        await asyncio.sleep(_UNAUTHORIZED_RETRY_SECONDS)


async def watch_domain(kube: devlet.Kube, names: Names, domain: Domain) -> AsyncIterator[Object | None]:
    """Yield the ComputeDomain after each change, or None if it is gone, replaced or being deleted."""
    async for found in watch(kube, names.api_version, DOMAIN, domain.namespace, fields=f"metadata.name={domain.name}"):
        yield next(filter(domain.is_live, found), None)


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def keep_one_task_each(
    keys: Set[Key],
    running: dict[Key, asyncio.Task[None]],
    group: asyncio.TaskGroup,
    work: Callable[[Key], Coroutine[Any, Any, None]],
) -> None:
    """Start `work` for each key that has no task in `running`, and cancel the tasks whose key has gone."""
    for key in running.keys() - keys:
        running.pop(key).cancel()
    running |= {key: group.create_task(work(key)) for key in keys - running.keys()}


@contextlib.contextmanager
def first_failure() -> Iterator[None]:
    """Raise the first error inside a task group's ExceptionGroup, whose own text does not say what went wrong."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
