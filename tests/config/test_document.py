import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from devlet.config import document, load_config
from devlet.model.errors import ConfigError
from tests.config.conftest import assert_names

CLEAN = """\
drivers:
  - type: mock
    name: gpu.example.com
    resources:
      gpu:
        count: 8
        attributes: {model: "Zoë \\\\ud83d"}
"""
DATA = yaml.safe_load(CLEAN)


@pytest.fixture(autouse=True, params=["CSafeLoader", "SafeLoader"])
def parser(request, monkeypatch):
    monkeypatch.setattr(document, "_PARSER", getattr(yaml, request.param, yaml.SafeLoader))


SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "document marks": f"---\n{CLEAN}...\n---\n",
    "json": json.dumps(DATA),
    "compact json": json.dumps(DATA, separators=(",", ":"), ensure_ascii=False),
    "quoted number": CLEAN.replace("8\n", '"8"\n'),
    "merge": "x-a: &a {count: 8}\nx-b: &b {count: 1}\n" + CLEAN.replace("count: 8", "<<: [*a, *b]"),
    "key before a merge": "x-a: &a {count: 1}\n" + CLEAN + "        <<: *a\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_config_means_the_same_however_it_was_saved(load, way):
    assert [replace(entry, place="") for entry in load(SAVED[way])] == [replace(load(CLEAN)[0], place="")]


def test_json_may_be_indented_with_tabs(load, monkeypatch):
    monkeypatch.setattr(document, "_PARSER", yaml.CSafeLoader)
    assert load(json.dumps(DATA, indent="\t").encode())[0].settings == load(CLEAN)[0].settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("escaped", [True, False])
def test_text_in_json_is_what_a_json_parser_reads(encoding, escaped):
    texts = ["😀 é", r"\ud83d\ude00", "\\😀", '"a" // b', "\x85\u2028\t\x1b", "http://a/*"]
    content = json.dumps({"😀": texts}, indent=1, ensure_ascii=escaped).replace("\n", "\r\n").encode(encoding)
    parsed = document.parse_document(Path("a.json"), content)
    assert [each.value for each in parsed.root["😀"]] == texts
    assert parsed.place(("😀", 5)) == "a.json:8"


def test_yaml_keeps_escapes_where_it_has_none():
    assert document.parse_document(Path("a"), rb"""{a: '"\ud83d\ude00"'}""").root["a"].value == r'"\ud83d\ude00"'


@pytest.mark.parametrize("name", ["devlet.json", "devlet.yaml"])
@pytest.mark.parametrize(
    ("line", "comment"), [(1, "// the lab's cards"), (1, "/* a\n b */"), (2, "  // note: one"), (5, "  // a")]
)
def test_comment_with_slashes_is_named_at_its_line(write, name, line, comment):
    lines = json.dumps(DATA, indent=2).split("\n")
    lines.insert(line - 1, comment)
    with pytest.raises(ConfigError) as caught:
        load_config(write(name, "\n".join(lines).encode()))
    assert_names(str(caught.value), f"{name}:{line}", ["'//'"])


def test_comment_after_a_json_value_does_not_become_a_part_of_it():
    with pytest.raises(ConfigError, match=r"a\.json:2: .*'//'"):
        document.parse_document(Path("a.json"), b'{\n"cores": 2 // or 4\n}')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_of_a_file_does_not_depend_on_how_it_was_saved(encoding):
    assert document.text_of(CLEAN.replace("\n", "\r\n").encode(encoding)) == CLEAN


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("", 1, "the file is empty"),
        ("# nothing\n---\n", 1, "the file is empty"),
        (CLEAN + "        count: 9\n", 8, "'count' is already on line 6"),
        (CLEAN.replace("    name", "\tname").encode(), 3, "a tab"),
        (CLEAN.replace("    name", "\xa0\xa0\xa0\xa0name"), 3, "no-break space"),
        (CLEAN.replace("name: ", "name:\xa0"), 3, "no-break space"),
        (f"```yaml\n{CLEAN}```\n", 1, "'`'"),
        (f"{CLEAN}---\n{CLEAN}", 9, "a second YAML document"),
        (CLEAN.replace("gpu.example.com", "'gpu"), 3, "not valid YAML"),
        (CLEAN.replace("8\n", "{node}-1\n"), 6, "in quotes"),
        (CLEAN.replace("8\n", "*eight\n"), 6, "*eight refers to nothing"),
        ("a: &a [*a]", 1, "*a refers to nothing"),
        ("a:\n  <<: 1", 2, "merges mappings only"),
        ("a: {{ .Values.a }}", 1, "used as a key"),
        (CLEAN.replace("8\n", "!!python/name:print\n"), 6, "the tag"),
        (CLEAN.encode("latin-1"), 7, "UTF-8"),
        (CLEAN.replace("ë", "e").encode("utf-16-le"), 1, "UTF-8"),
        (CLEAN.replace("8\n", "\x1b\n"), 6, "control character"),
    ],
)
def test_what_is_not_plain_yaml_is_refused_at_its_line(refusal, content, line, cause):
    assert_names(refusal(content), f"devlet.yaml:{line}", [cause])


def many_entries(resources, count=256):
    entries = "".join(f"- {{type: mock, name: n{n}.io, resources: *r}}\n" for n in range(count))
    return f"x-r: &r {resources}\ndrivers:\n{entries}"


PAST_LIMITS = {
    "over 1 MiB": "#" * (2**20 + 1),
    "nested more than 32 deep": "[" * 500_000,
    "over 50000 values": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
    "more than 32 deep": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200)),
    "over 2 MiB of text": f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 20_000}]",
    "60000 devices in all": many_entries("{gpu: {count: 10000}}"),
    "550000 shares in all": many_entries("{gpu: {count: 5, shares: 10000}}"),
    "1100 resources in all": many_entries("{" + ", ".join(f"r{n}: " for n in range(100)) + "}", 20),
    "reports take over 2 MiB": many_entries(f"{{gpu: {{count: 10000, report: {{data: {{a: {[[]] * 2000}}}}}}}}}", 1),
    "510000 shares in all": "x-g: &g [{count: 10000}]\ndevices:\n"
    + "".join(f"- {{name: r{n}, groups: *g}}\n" for n in range(256)),
    "keep at most 256": "drivers: [" + "{}, " * 257 + "]",
}


@pytest.mark.parametrize("cause", PAST_LIMITS)
def test_file_past_a_limit_is_refused(refusal, cause):
    assert cause in refusal(PAST_LIMITS[cause])


def test_entries_that_share_a_name_count_once_against_the_limits(load):
    entry = "- {{type: mock, name: a.io, when: {{names: n{}}}, resources: {{gpu: {{count: 10000}}}}}}\n"
    assert len(load("drivers:\n" + "".join(map(entry.format, range(6))))) == 6


def test_file_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file or directory; give"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)
    with pytest.raises(ConfigError, match="over 1 MiB"):
        load_config(Path("/dev/zero"))


def test_mistake_in_a_merged_value_is_placed_where_it_was_written(refusal):
    assert refusal("x-a: &a\n  count: many\n" + CLEAN.replace("count: 8", "<<: *a")).startswith("devlet.yaml:2: ")


PIECES = st.sampled_from([*"\n\t :-[]{},'\"#|>?~\0\x85\u2028", "&a ", "*a", "<<: ", "!!int ", "---\n", '"\\ud800"', ""])


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 12), PIECES), min_size=1, max_size=3))
def test_damaged_file_loads_or_is_a_config_error(load, damage):
    text = CLEAN
    for at, length, piece in damage:
        text = text[:at] + piece + text[at + length :]
    with contextlib.suppress(ConfigError):
        assert load(text.encode())
