"""Where the layers count what they do. It does nothing unless the agent serves metrics, and so costs no import."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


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
