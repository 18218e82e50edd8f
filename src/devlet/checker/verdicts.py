"""The result of each rule of `devlet check`, and the report of those results as text, JSON or JUnit.

The fields of the JSON and JUnit reports are public. A verdict can quote the plugin, which may say anything, so control
characters are escaped before they reach a terminal or XML.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from devlet.model.names import printable

Outcome = Literal["passed", "failed", "not-applicable"]

_WORDS = {"passed": "passed", "failed": "FAILED", "not-applicable": "n/a"}


class Failed(Exception):
    """The plugin broke the rule. The text says what was seen."""


class NotApplicable(Exception):
    """The rule does not apply to this plugin. The text says why."""


@dataclass(frozen=True)
class Verdict:
    rule: str
    effect: str
    """What a plugin that breaks the rule would do to a real cluster."""
    outcome: Outcome
    saw: str
    """What the checker saw, or why the rule is not applicable."""
    seconds: float = 0
    output: Sequence[str] = ()
    """After a failure, the last lines that the plugin printed."""


def short_list(items: Sequence[str], limit: int = 3) -> str:
    """Such as "a, b, c and 2 more"."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def as_text(verdict: Verdict) -> str:
    lines = [f"{_WORDS[verdict.outcome]:<7} {verdict.rule}: {verdict.saw}"]
    if verdict.outcome == "failed":
        lines.append(f"        On a cluster: {verdict.effect}")
        lines += [f"        | {text}" for text in verdict.output]
    return "\n".join(map(printable, lines))


def summary(verdicts: Sequence[Verdict]) -> str:
    counts = Counter(verdict.outcome for verdict in verdicts)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['not-applicable']} not applicable"


def as_json(verdicts: Sequence[Verdict], release: str) -> str:
    rules = [
        {
            "name": verdict.rule,
            "result": verdict.outcome,
            "saw": verdict.saw,
            "effect": verdict.effect,
            "seconds": round(verdict.seconds, 3),
            "output": list(verdict.output),
        }
        for verdict in verdicts
    ]
    return json.dumps({"kubernetes": release, "rules": rules}, indent=2)


def as_junit(verdicts: Sequence[Verdict]) -> str:
    counts = Counter(verdict.outcome for verdict in verdicts)
    totals = {"tests": len(verdicts), "failures": counts["failed"], "errors": 0, "skipped": counts["not-applicable"]}
    top = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(top, "testsuite", {"name": "devlet check"} | {k: str(n) for k, n in totals.items()})
    for verdict in verdicts:
        name, saw = verdict.rule, printable(verdict.saw)
        case = ElementTree.SubElement(suite, "testcase", classname="devlet", name=name, time=f"{verdict.seconds:.3f}")
        if verdict.outcome == "failed":
            ElementTree.SubElement(case, "failure", message=saw).text = as_text(verdict)
        elif verdict.outcome == "not-applicable":
            ElementTree.SubElement(case, "skipped", message=saw)
        else:
            ElementTree.SubElement(case, "system-out").text = saw
    ElementTree.indent(top)
    return ElementTree.tostring(top, encoding="us-ascii", xml_declaration=True).decode()  # type: ignore[no-any-return]
