"""Each call of the driver API or the test kit can be made with its arguments in the order that the manual shows."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import devlet
from devlet import testing
from devlet.agent.host import NodeHost
from devlet.kube.objects import DriverKube

DOCS = Path(__file__).parents[2] / "docs"
PUBLIC = {name: getattr(package, name) for package in (devlet, testing) for name in package.__all__}
CLASSES = [value for value in PUBLIC.values() if isinstance(value, type)]
IMPLEMENTATIONS = {devlet.Host: NodeHost, devlet.Kube: DriverKube}


def shown_calls():
    """A call is a signature if its arguments without a keyword are all plain names."""
    for page in sorted(set(DOCS.rglob("*.md")) - {DOCS / "testing.md"}):  # That page is about the harness.
        for text in dict.fromkeys(re.findall(r"`(?:await )?([\w.]+\([^`\n]+\))`", page.read_text())):
            try:
                call = ast.parse(text, mode="eval").body
            except SyntaxError:
                continue
            if isinstance(call, ast.Call) and call.args and all(isinstance(each, ast.Name) for each in call.args):
                yield text, call


def candidates(name):
    """The parameters of each public class or method of that name."""
    if name in PUBLIC and not (isinstance(PUBLIC[name], type) and issubclass(PUBLIC[name], Exception)):
        yield [list(inspect.signature(PUBLIC[name]).parameters.values())]
    for cls in CLASSES:
        if inspect.isfunction(getattr(cls, name, None)):
            owners = {cls, IMPLEMENTATIONS.get(cls, cls)}
            yield [list(inspect.signature(getattr(owner, name)).parameters.values())[1:] for owner in owners]


def fits(call, parameters):
    names = [each.id for each in call.args] + [each.arg for each in call.keywords]
    if "..." in ast.unparse(call):  # This is an example of use.
        return set(names) <= {each.name for each in parameters}
    return names == [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][: len(names)]


SIGNATURES = {
    text: (call, found)
    for text, call in shown_calls()
    if (found := list(candidates(ast.unparse(call.func).rpartition(".")[2])))
}


def test_manual_shows_the_signatures_of_the_edits():
    assert {"Mount", "DeviceNode", "OciHook"} <= {text.partition("(")[0] for text in SIGNATURES}


@pytest.mark.parametrize("text", SIGNATURES)
def test_signature_in_the_manual_takes_its_arguments_by_position(text):
    call, found = SIGNATURES[text]
    assert any(all(fits(call, parameters) for parameters in versions) for versions in found), found
