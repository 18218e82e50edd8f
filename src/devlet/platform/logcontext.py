"""What a log line is about. Tasks and hook threads inherit it, so a driver's own lines carry it too."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

subject: ContextVar[Mapping[str, str]] = ContextVar("subject", default=MappingProxyType({}))


@contextlib.contextmanager
def about(**fields: object) -> Iterator[None]:
    token = subject.set({**subject.get(), **{name: str(value) for name, value in fields.items() if value}})
    try:
        yield
    finally:
        subject.reset(token)
