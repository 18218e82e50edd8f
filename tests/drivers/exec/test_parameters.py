"""A claim's parameters against the entry's JSON Schema."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from devlet import Rejected
from devlet.drivers.exec.parameters import accepted, check_schema
from devlet.drivers.exec.settings import Settings
from devlet.model.schema import Invalid


def settings(schema, **others):
    return Settings(("true",), parameters=schema, **others)


def test_entry_with_no_schema_takes_no_parameters():
    assert accepted(settings(None), {}, ()) == {}
    with pytest.raises(Rejected, match="speed"):
        accepted(settings(None), {"speed": 1}, ())


def test_only_a_class_may_set_a_class_only_parameter():
    entry = settings({"properties": {"overclock": {"type": "boolean"}}}, class_only=("overclock",))
    assert accepted(entry, {"overclock": True}, ()) == {"overclock": True}
    with pytest.raises(Rejected, match="DeviceClass"):
        accepted(entry, {"overclock": True}, {"overclock"})


def test_anchored_pattern_allows_no_final_line_break():
    entry = settings({"properties": {"name": {"$ref": "#/$defs/word"}}, "$defs": {"word": {"pattern": "^[a-z]+$"}}})
    check_schema(entry)
    with pytest.raises(Rejected, match="name"):
        accepted(entry, {"name": "fft\n"}, ())


@pytest.mark.parametrize("others", ["additionalProperties", "unevaluatedProperties"])
@pytest.mark.parametrize("key", ["a" * 60 + "!", "a\n"], ids=["backtracking", "line break"])
def test_keys_are_matched_as_values_are(others, key):
    with pytest.raises(Rejected, match="bad parameters"):
        accepted(settings({"patternProperties": {"^(a+)+$": {}}, others: False}), {key: 1}, ())


def test_check_that_would_take_for_ever_is_cut_off():
    branch, value = {"properties": {"a": {"$ref": "#"}}}, {}
    for _ in range(30):
        value = {"a": value}
    with pytest.raises(Rejected, match="too long"):
        accepted(settings({"allOf": [branch, branch]}), value, ())


def test_burst_of_claims_starts_few_checks_at_once(monkeypatch):
    running, counts, run = [], [], subprocess.run

    def counted(_, **options):
        running.append(1)
        counts.append(len(running))
        done = run(["true"], **options)
        running.pop()
        return done

    monkeypatch.setattr(subprocess, "run", counted)
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda n: accepted(settings({}), {"burst": n}, ()), range(20)))
    assert len(counts) == 20 and max(counts) <= 2


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": 3}, "not a JSON Schema"),
        ({"$schema": "mine"}, "draft"),
        ({"properties": {"a": {"pattern": "(?=a)"}}}, "RE2"),
        ({"patternProperties": {"(?=a)": {}}}, "RE2"),
        ({"properties": {"a": {"type": "string", "default": 1}}}, "default"),
    ],
)
def test_wrong_schema_is_refused_when_it_is_loaded(schema, cause):
    with pytest.raises(Invalid, match=cause):
        check_schema(settings(schema))


def test_remote_reference_is_refused_and_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        reference = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema"}
        with pytest.raises(Invalid, match="reference"):
            check_schema(settings({"properties": {"a": reference}}))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_agent_does_not_load_the_schema_library():
    code = "import sys, devlet.drivers.exec.driver; sys.exit('jsonschema' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
