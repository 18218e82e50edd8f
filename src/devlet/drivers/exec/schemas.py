"""Supplies `devlet schema exec`."""

from devlet.drivers.exec.protocol import json_schema

SCHEMAS = {"exec": json_schema}
