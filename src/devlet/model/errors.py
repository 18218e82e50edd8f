"""The exceptions that devlet expects, and how any exception is worded for a person.

A driver's hook raises `NotYet` or `Rejected` to say whether a retry can help. devlet's own code raises `Failure`. The
text of these three is written for the user, so it is shown as it is, with no traceback.
"""


class NotYet(Exception):
    """Raised by a hook: try again shortly, and show the reason on the pod if time runs out."""


class Rejected(Exception):
    """Raised by a hook: retrying cannot help, so answer at once. The kubelet may still ask again later."""


class Failure(Exception):
    """devlet could not do what was asked. The text is complete, and is shown without a traceback."""


class ConfigError(Failure):
    """A config, option or driver cannot be loaded. The text gives the place, the cause and the fix."""


class KubeError(Exception):
    """A request to the API server failed. `status` is the HTTP status, or 0 if there was no answer."""

    status: int


def explain(error: BaseException) -> str:
    """The text to show a person. An unexpected error also gets its type's name, as its text may say little."""
    if isinstance(error, NotYet | Rejected | Failure) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
