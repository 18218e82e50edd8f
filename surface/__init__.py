"""The public surface, taken from the code. surface.txt has one promise a line, so adding to it changes no line."""

from collections.abc import Iterable
from pathlib import Path

FILE = Path(__file__).with_name("surface.txt")


def of_the_code() -> set[str]:
    from surface import declared, exports, observed

    return {*exports.lines(), *declared.lines(), *observed.lines()}


def recorded() -> set[str]:
    return set(FILE.read_text().splitlines())


def broken(gone: Iterable[str]) -> str:
    promise = (
        "What has been on main is public for good: the drivers, configs, scripts and dashboards that use it must go on "
        "working. Bring these back, and give anything new a name of its own. Only a line that has never been on main "
        f"may be deleted from {FILE.name}."
    )
    return "\n  ".join([promise, *sorted(gone)])
