"""Decoding of plain data into a driver's dataclasses, for settings and parameters alike.

Data is JSON, whose types are strict, or a tree with `Written` leaves, which take the type that is wanted.
msgspec checks constraints and parses the likes of dates. The walk is ours, because msgspec has no second
spelling of a key, no union of dataclasses and no place for `ClassOnly`, and gives a path only as prose.
"""

from devlet.model.schema.decoding import (
    Invalid,
    KeyPath,
    decode,
    dotted,
    likeness,
    options_for,
    spelled,
    suggestion,
    unknown_key,
)
from devlet.model.schema.shapes import (
    ANY,
    Field,
    Shape,
    Undecodable,
    Written,
    camel_case,
    encode,
    field_for,
    fields_of,
    read_scalar,
    records_in,
    shape_of,
    substituted,
)

__all__ = [
    "ANY",
    "Field",
    "Invalid",
    "KeyPath",
    "Shape",
    "Undecodable",
    "Written",
    "camel_case",
    "decode",
    "dotted",
    "encode",
    "field_for",
    "fields_of",
    "likeness",
    "options_for",
    "read_scalar",
    "records_in",
    "shape_of",
    "spelled",
    "substituted",
    "suggestion",
    "unknown_key",
]
