"""A claim's parameters against the entry's JSON Schema."""

import socket
import subprocess
import sys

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


def test_check_that_would_take_for_ever_is_cut_off():
    with pytest.raises(Rejected, match="too long"):
        accepted(settings({"patternProperties": {"^(a+)+$": {}}}), {"a" * 60 + "!": 1}, ())


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": 3}, "not a JSON Schema"),
        ({"$schema": "mine"}, "draft"),
        ({"properties": {"a": {"pattern": "(?=a)"}}}, "RE2"),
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
