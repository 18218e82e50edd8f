"""Context variables that let any layer label its log lines and count its work, without knowing the agent.

`about` names what the current task is working on, such as a driver, a claim or a device. Tasks and hook threads inherit
that, so a driver's own log lines carry it too. `meters` receives the measurements. It does nothing unless the agent
serves metrics.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

import msgspec


class Outcome(msgspec.Struct):
    failed: bool = False
    """A handler sets this if its gRPC call succeeds but has an error in its answer."""


class Meters:
    """Measures nothing. The agent's subclass takes the driver's name for each measurement from `subject`."""

    @contextlib.contextmanager
    def call(self, method: str, outcome: Outcome) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def hook(self, name: str) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def slice_write(self, verb: str) -> Iterator[None]:
        yield

    def registration(self, api: str) -> None:
        pass


_NONE = Meters()
meters: ContextVar[Meters] = ContextVar("meters", default=_NONE)
call_outcome: ContextVar[Outcome] = ContextVar("call_outcome")


subject: ContextVar[Mapping[str, str]] = ContextVar("subject", default=MappingProxyType({}))


@contextlib.contextmanager
def about(**fields: object) -> Iterator[None]:
    token = subject.set({**subject.get(), **{name: str(value) for name, value in fields.items() if value}})
    try:
        yield
    finally:
        subject.reset(token)
