from __future__ import annotations

import datetime
import enum
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
import pytest
from msgspec import Meta

from devlet.model.schema import Invalid, Undecodable, Written, decode, encode, read_scalar, records_in, shape_of

T = TypeVar("T")


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = 2


@dataclass(frozen=True)
class Usb:
    vendor_id: str
    ports: Annotated[int, Meta(ge=1)] = 1

    def __post_init__(self):
        if self.vendor_id == "field":
            raise ValueError("vendor_id: not that; try another")
        if self.vendor_id == "whole":
            raise ValueError("note: not that; try another")
        if self.vendor_id == "bug":
            raise KeyError("oops")


@dataclass
class Rule:
    usb: Usb | list[Usb] = field(default_factory=list)
    note: str = None


@dataclass
class Box(Generic[T]):
    items: list[T]


@dataclass
class Tree:
    children: list[Tree]


class Cat(msgspec.Struct, tag="cat", tag_field="kind"):
    lives_left: int = 9


class Dog(msgspec.Struct, tag="dog", tag_field="kind"):
    good: bool = msgspec.field(default=True, name="isGood")


def read(hint, data):
    return decode(shape_of(hint), data)


def refusal(hint, data):
    with pytest.raises(Invalid) as caught:
        read(hint, data)
    return caught.value


@pytest.mark.parametrize(
    ("hint", "data", "expected"),
    [
        (Rule, {"usb": {"vendorId": "a"}}, Rule(Usb("a"))),
        (Rule, {"usb": [{"vendor_id": "a", "ports": 2}], "note": None}, Rule([Usb("a", 2)])),
        (Box[Speed], {"items": ["slow", 2]}, Box([Speed.SLOW, Speed.FAST])),
        (Cat | Dog, {"kind": "dog", "isGood": False}, Dog(False)),
        (Cat | Dog, {"livesLeft": 1}, Cat(1)),
        (Mapping[int, Sequence[str]], {"1": ["a"]}, {1: ("a",)}),
        (tuple[int, str], [1, "a"], (1, "a")),
        (frozenset[int], [1, 1], frozenset([1])),
        (float, 1, 1.0),
        (Path, "/dev", Path("/dev")),
        (datetime.date, "2024-01-02", datetime.date(2024, 1, 2)),
        (Annotated[int | None, Meta(ge=1)], None, None),
        (Any, {"a": [None]}, {"a": [None]}),
    ],
)
def test_json_decodes_and_encodes_again(hint, data, expected):
    value = read(hint, data)
    assert (value, type(value)) == (expected, type(expected))
    assert read(hint, json.loads(json.dumps(encode(value)))) == expected


@pytest.mark.parametrize(
    ("hint", "data"),
    [(int, "8"), (int, True), (int, 1.0), (str, 8), (bool, 1), (float, 10**400), (Literal[1], True), (Usb, None)],
)
def test_json_types_are_strict(hint, data):
    assert "; use " in str(refusal(hint, data))


@pytest.mark.parametrize(
    ("hint", "text", "expected"),
    [
        *[(str, text, text) for text in ("0403", "2838", "1.10", "true", "0x10", "1e3")],
        *[(Any, text, text) for text in ("0403", "yes", "off", "0o17", "1_000", "12:30", "2024-01-02", ".inf")],
        (str | list[str] | None, "8", "8"),
        (str | None, "~", None),
        (Any, "0x10", 16),
        (Any, "-1e3", -1000.0),
        (str | int, "8", 8),
        (str | int, "1.10", "1.10"),
        (bool, "No", False),
        (Literal["1.10", 2], "1.10", "1.10"),
        (Speed, "2", Speed.FAST),
    ],
)
def test_written_scalar_takes_the_type_that_is_wanted(hint, text, expected):
    value = read(hint, read_scalar(text))
    assert (value, type(value)) == (expected, type(expected))


def test_quotes_decide_only_where_the_type_does_not():
    quoted = Written("8", "8")
    assert [read(hint, quoted) for hint in (int, int | Literal["auto"], int | str, Any)] == [8, 8, "8", "8"]


@pytest.mark.parametrize(
    ("usb", "path", "text"),
    [
        ([{"vendorID": "a"}], (0, "vendorID"), "unknown key 'vendorID' in usb[0]; did you mean 'vendorId'?"),
        ({"zzz": 1}, ("zzz",), "unknown key 'zzz' in usb; use one of vendorId, ports"),
        ({}, ("vendorId",), "usb.vendorId is missing; set it to text"),
        ({"vendorId": "a", "ports": 0}, ("ports",), "usb.ports is 0; use a whole number, at least 1"),
        ({"vendorId": "a", "vendor_id": "a"}, ("vendor_id",), "usb.vendorId is given again as 'vendor_id'; keep"),
        ("a\n", (), "usb is 'a\\n'; use a mapping or a list"),
        ({"vendorId": "field"}, ("vendorId",), "usb.vendorId: not that; try another"),
        ({"vendor_id": "field"}, ("vendor_id",), "usb.vendor_id: not that; try another"),
        ({"vendorId": "whole"}, (), "usb: note: not that; try another"),
        ({"vendorId": "bug"}, (), "usb: KeyError: 'oops'"),
    ],
)
def test_error_has_the_path_the_cause_and_the_fix(usb, path, text):
    error = refusal(Rule, {"usb": usb})
    assert error.path == ("usb", *path)
    assert str(error).startswith(text)


def test_error_in_a_union_is_that_of_the_option_that_was_meant():
    assert str(refusal(Cat | Dog, {"kind": "dog", "isGood": 1})) == "isGood is 1; use true or false"


@pytest.mark.parametrize("hint", [complex, Callable[[], int], Box[complex], Tree, Annotated[str, Meta(ge=1)]])
def test_type_that_no_data_could_fit_is_refused(hint):
    with pytest.raises(Undecodable, match="; "):
        records_in(shape_of(hint))
