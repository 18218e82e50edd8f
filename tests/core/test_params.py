import enum
import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devlet import ClassOnly, Driver, Rejected
from devlet.core.params import ParamsSchema
from devlet.model.errors import ConfigError

T = TypeVar("T")


class Mode(enum.Enum):
    ECO = "eco"


@dataclass
class Power:
    watts: int = 100
    max_watts: Annotated[int, ClassOnly] = 200

    def __post_init__(self):
        if self.watts > self.max_watts:
            raise ValueError(f"watts: it is over {self.max_watts}; lower it")


class Slice(msgspec.Struct, tag="slice", tag_field="by"):
    millis: int = 10
    fair: bool = False


class Split(msgspec.Struct, tag="split", tag_field="by"):
    parts: int = 2
    pinned: Annotated[bool, ClassOnly] = False


@dataclass
class Params:
    bitstream: Literal["idle", "fft"] = "idle"
    mode: Mode = Mode.ECO
    power: Power = field(default_factory=lambda: Power(watts=50))
    spare: Power | None = None
    rails: list[Power] = field(default_factory=list)
    named: dict[str, Power] = field(default_factory=dict)
    sharing: Slice | Split = field(default_factory=Slice)
    host_path: Annotated[str, ClassOnly] | None = None
    extra: dict[str, Any] = field(default_factory=lambda: {"a": {"b": 1}})


def schema_of(params):
    class Fpga(Driver[params]): ...

    return ParamsSchema(Fpga)


SCHEMA = schema_of(Params)


def rejection(from_class, from_claim, schema=SCHEMA):
    with pytest.raises(Rejected) as caught:
        schema.merge(from_class, from_claim)
    return str(caught.value)


def test_defaults_are_complete_json():
    stored = SCHEMA.merge([], [])
    assert stored["power"] == {"watts": 50, "maxWatts": 200}
    assert SCHEMA.build(json.loads(json.dumps(stored))) == Params()


def test_claim_wins_over_class_over_defaults_and_objects_merge():
    from_class = [{"power": {"maxWatts": 70}}, {"power": {"max_watts": 80}, "bitstream": "idle", "spare": {}}]
    from_claim = [{"apiVersion": "a/v1", "kind": "A", "bitstream": "fft"}, {"extra": {"a": {"c": None}}}]
    before = json.dumps([from_class, from_claim])
    params = SCHEMA.build(SCHEMA.merge(from_class, from_claim))
    assert params == Params("fft", power=Power(50, 80), spare=Power(), extra={"a": {"b": 1, "c": None}})
    assert json.dumps([from_class, from_claim]) == before


def test_claim_amends_or_replaces_one_of_several_kinds_of_object():
    from_class = [{"sharing": {"millis": 5}}]
    assert SCHEMA.build(SCHEMA.merge(from_class, [{"sharing": {"fair": True}}])).sharing == Slice(5, True)
    assert SCHEMA.merge(from_class, [{"sharing": {"by": "split"}}])["sharing"] == {
        "by": "split",
        "parts": 2,
        "pinned": False,
    }


@pytest.mark.parametrize(
    ("from_class", "from_claim", "expected"),
    [
        ({}, {"bitstream": "x"}, "the claim: bitstream is 'x'; use 'idle' or 'fft'"),
        ({"power": {"watts": "8"}}, {"power": {}}, "the DeviceClass: power.watts is '8'; use a whole number"),
        ({"bitsream": "fft"}, {}, "the DeviceClass: unknown key 'bitsream'; did you mean 'bitstream'?"),
        ({"hostPath": "a", "host_path": "b"}, {}, "the DeviceClass: hostPath is given again"),
        ({}, {"rails": [{"watts": 201}]}, "the claim: rails[0].watts: it is over 200; lower it"),
        ({}, {"power": None}, "the claim: only a DeviceClass may change power.maxWatts"),
        ({}, {"bitstream": None}, "the claim: bitstream is null"),
        ({}, [], "the claim: they are not a JSON object"),
        ({}, {"extra": {"a": float("nan")}}, "the claim: they are not JSON"),
        ({}, {"extra": {"a": "é" * 5120}}, "the claim: they take 10258 bytes"),
        ({}, {"extra": json.loads("[" * 500 + "]" * 500)}, "the claim: they are nested more than 32 deep"),
    ],
)
def test_wrong_parameter_is_refused_by_name_and_author(from_class, from_claim, expected):
    assert rejection([from_class], [from_claim]).startswith(f"bad parameters from {expected}")


GUARDED = {
    "hostPath": "/a",
    "spare": {"maxWatts": 150},
    "rails": [{"maxWatts": 150}],
    "named": {"a": {"maxWatts": 150}},
    "sharing": {"by": "split", "pinned": True},
}


@pytest.mark.parametrize(
    ("from_claim", "name"),
    [
        ([{"hostPath": "/"}], "hostPath"),
        ([{"host_path": None}], "hostPath"),
        ([{"power": {"max_watts": 200}}], "power.maxWatts"),
        ([{"named": {"new": {"maxWatts": 999}}}], "named.new.maxWatts"),
        ([{"rails": [{"maxWatts": 150}]}], "rails[0].maxWatts"),
        ([{"rails": [{}]}], "rails[0].maxWatts"),
        ([{"rails": []}], "rails[0].maxWatts"),
        ([{"spare": None}], "spare.maxWatts"),
        ([{"spare": None}, {"spare": {}}], "spare.maxWatts"),
        ([{"sharing": {"by": "slice"}}], "sharing.pinned"),
    ],
)
def test_claim_cannot_touch_what_is_class_only(from_claim, name):
    message = rejection([GUARDED], from_claim)
    assert "only a DeviceClass may" in message
    assert name in message


KEYS = st.sampled_from([*GUARDED, "host_path", "power", "watts", "maxWatts", "max_watts", "a", "by", "pinned", "parts"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 999, "slice", "split"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=2), max_size=2))
def test_any_claim_is_rejected_or_leaves_the_class_only_values_alone(from_claim):
    try:
        params = SCHEMA.build(SCHEMA.merge([GUARDED], from_claim))
    except Rejected:
        return
    assert (params.host_path, params.sharing.pinned, params.power.max_watts) == ("/a", True, 200)
    assert {power.max_watts for power in (params.spare, params.rails[0], params.named["a"])} == {150}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_anything_stored_can_be_built(stored):
    assert isinstance(SCHEMA.build(stored), Params)


def test_what_another_version_stored_is_built_as_nearly_as_can_be():
    stored = {"gone": 1, "bitstream": "old", "mode": "old", "rails": "old", "power": {"watts": 999, "gone": 1}}
    params = SCHEMA.build(stored)
    assert (params.bitstream, params.mode, params.rails, params.power.watts) == ("old", Mode.ECO, [], 999)


def test_each_build_is_fresh():
    stored = SCHEMA.merge([], [])
    SCHEMA.build(stored).extra["a"]["b"] = 2
    assert SCHEMA.build(stored) == Params()


def test_required_parameter_has_no_default_but_does_not_stop_a_release():
    class Required(msgspec.Struct, frozen=True):
        kind: str

        def __post_init__(self):
            self.kind.lower()

    schema = schema_of(Required)
    assert rejection([], [], schema) == "bad parameters: kind is missing; set it to text"
    assert schema.merge([], [{"apiVersion": "a/v1", "kind": "A"}]) == {"kind": "A"}
    assert schema.build({}).kind is None


def test_plain_driver_takes_no_parameters():
    class Plain(Driver): ...

    for schema in (ParamsSchema(Plain), schema_of(None), schema_of(Any)):
        assert schema.merge([], [{"apiVersion": "a/v1", "kind": "A"}]) == {}
        assert schema.build({"old": 1}) is None
        assert "unknown key 'a'; this driver takes no parameters" in rejection([], [{"a": 1}], schema)


def test_type_is_found_through_subclasses_and_generic_bases():
    U = TypeVar("U")

    class Mixin(Generic[T]): ...

    class Base(Driver[T], Generic[U, T]): ...

    class Middle(Mixin[int], Base[str, Power]): ...

    class Leaf(Middle): ...

    assert ParamsSchema(Leaf).build({}) == Power()
    assert ParamsSchema(Base).build({}) is None
    assert schema_of("Power").build({}) == Power()


@dataclass
class BadDefault:
    size: int = "big"


@pytest.mark.parametrize("params", [int, complex, list[int], "Absent", BadDefault])
def test_type_that_cannot_hold_parameters_is_a_config_error(params):
    with pytest.raises(ConfigError, match=r"parameters.*Fpga.*; "):
        schema_of(params)
