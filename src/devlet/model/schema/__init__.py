"""Decodes plain data into a driver's dataclasses: its settings from the config, and its parameters from a claim.

The data is either JSON, whose types are strict, or a tree from a YAML file with `Written` leaves, which take the type
that the field wants. msgspec checks constraints and parses values such as dates. The walk over the data is our own,
because msgspec has no second spelling of a key, no union of dataclasses and no place for `ClassOnly`. It also gives an
error's path only as prose, and the config loader needs the path to find the line.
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
