"""Where the layers count what they do. It does nothing unless the agent serves metrics, and so costs no import."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType


@dataclass
class Outcome:
    failed: bool = False
    """For a call that succeeds with an error in its answer."""


class Meters:
    """The driver's name comes from the log context."""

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


# MERGED: What a log line is about. Tasks and hook threads inherit it, so a driver's own lines carry it too.

subject: ContextVar[Mapping[str, str]] = ContextVar("subject", default=MappingProxyType({}))


@contextlib.contextmanager
def about(**fields: object) -> Iterator[None]:
    token = subject.set({**subject.get(), **{name: str(value) for name, value in fields.items() if value}})
    try:
        yield
    finally:
        subject.reset(token)
