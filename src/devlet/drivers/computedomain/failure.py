"""A task group's error says only that there was one."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def first_failure() -> Iterator[None]:
    """Raise the cause itself, so that a refused watch or a port in use is shown as that."""
    try:
        yield
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
