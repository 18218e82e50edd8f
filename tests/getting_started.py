"""The files, commands and outputs of docs/getting-started.md."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/getting-started.md").read_text()
FILES = dict(re.findall(r"Save this as `(.+)`:\n\n```yaml\n((?s:.*?))```", PAGE))


def steps():
    """Each command line, with the output that the page shows for it. An output belongs to the command before it."""
    found = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
        if language == "sh":
            found += [(line, "") for line in block.splitlines()]
        elif language == "text":
            found[-1] = (found[-1][0], block)
    return found


def missing(shown, printed):
    """The lines of `shown` that were not printed.

    Lines are compared by their words, since column widths and the order of a device's holders may differ. A line that
    ends in `...` may go on with any text.
    """

    def words(line):
        return sorted(line.replace(",", " ").split())

    def matches(wanted, line):
        if wanted.endswith("..."):
            return line.strip().startswith(wanted.removesuffix("...").strip())
        return words(wanted) == words(line)

    return [each for each in shown.splitlines() if not any(matches(each, line) for line in printed.splitlines())]
