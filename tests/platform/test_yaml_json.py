import json

import pytest
import yaml

from devlet.platform import yaml_json


@pytest.mark.parametrize("read", [json.loads, lambda text: yaml.load(text, yaml.CSafeLoader)], ids=["json", "yaml"])
def test_every_code_point_means_the_same_to_both_readers(read):
    points = [*range(0xD800), *range(0xE000, 0x10001), 0x1F600, 0x1FFFF, 0x10FFFF]
    value = {"key \x85 ": " ".join(map(chr, points)), "escaped": "\\\x7f\\u0085"}
    assert read(yaml_json.encode(value)) == value
