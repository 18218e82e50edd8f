"""The verdicts as text, JSON and JUnit. The fields of the last two are public."""

import json
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from devlet.checker.verdicts import Verdict
from devlet.model.names import printable

_WORDS = {"passed": "passed", "failed": "FAILED", "not-applicable": "n/a"}


def line(verdict: Verdict) -> str:
    lines = [f"{_WORDS[verdict.outcome]:<7} {verdict.rule.name}: {verdict.saw}"]
    if verdict.outcome == "failed":
        lines.append(f"        On a cluster: {verdict.rule.effect}")
        lines += [f"        | {text}" for text in verdict.output]
    return "\n".join(map(printable, lines))


def summary(verdicts: Sequence[Verdict]) -> str:
    counts = Counter(verdict.outcome for verdict in verdicts)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['not-applicable']} not applicable"


def as_json(verdicts: Sequence[Verdict], release: str) -> str:
    rules = [
        {
            "name": verdict.rule.name,
            "result": verdict.outcome,
            "saw": verdict.saw,
            "effect": verdict.rule.effect,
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
        name, saw = verdict.rule.name, printable(verdict.saw)
        case = ElementTree.SubElement(suite, "testcase", classname="devlet", name=name, time=f"{verdict.seconds:.3f}")
        if verdict.outcome == "failed":
            ElementTree.SubElement(case, "failure", message=saw).text = line(verdict)
        elif verdict.outcome == "not-applicable":
            ElementTree.SubElement(case, "skipped", message=saw)
        else:
            ElementTree.SubElement(case, "system-out").text = saw
    ElementTree.indent(top)
    return ElementTree.tostring(top, encoding="us-ascii", xml_declaration=True).decode()  # type: ignore[no-any-return]
