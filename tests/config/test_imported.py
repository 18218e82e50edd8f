"""Loading the config of generic-device-plugin and smarter-device-manager."""

import json
import subprocess
import sys

import pytest
import yaml

from devlet.config.source import Source
from devlet.model.errors import ConfigError
from tests.drivers.imported import GITOPS, SMARTER, USB

FUSE = "{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}"


@pytest.fixture(autouse=True)
def _no_domain(monkeypatch):
    monkeypatch.delenv("DOMAIN", raising=False)


def one(group):
    return f"domain: a.b\ndevices:\n  - name: thing\n    groups:\n      - {group}\n"


@pytest.mark.parametrize("text", [GITOPS, SMARTER])
def test_saved_forms_give_the_same_settings(load, text):
    forms = [text, "\ufeff" + text.replace("\n", "\r\n"), json.dumps(yaml.safe_load(text), indent="\t")]
    forms.append(text.replace("count: 4", 'Count: "4"').replace("nummaxdevices: 20", "numMaxDevices: '20'"))
    first, *others = [[(entry.api, entry.settings) for entry in load(form.encode())] for form in forms]
    assert others == [first] * 3
    assert {api for api, _ in first} == {"device-plugin"}


@pytest.mark.parametrize("written", ["0403", "'0403'", "0x0403", "0X403", "403"])
def test_usb_id_is_hex_however_it_is_written(load, written):
    [entry] = load(one(f"usb: [{{vendor: {written}, product: 1E10}}]"))
    assert str(entry.settings.resource.groups[0].usb[0]) == "0403:1e10"


def test_unquoted_ids_that_now_match_are_named_in_a_file_alone(load):
    warnings = [text.partition(" is read")[0] for entry in load(USB) for text in entry.warnings if "unquoted" in text]
    assert warnings == [
        "devlet.yaml:10: the unquoted product 9302",
        "devlet.yaml:15: the unquoted vendor 0403",
        "devlet.yaml:16: the unquoted product 6001",
    ]
    assert load(one("usb: [{vendor: '0403', product: 0x6001}]"))[0].warnings == ()
    flag = "{name: uart, groups: [{usb: [{vendor: 0403, product: 6001}]}]}"
    assert Source(devices=(flag,), domain="a.b").load()[0].warnings == ()


def test_flags_beat_the_variable_which_beats_the_file(write, monkeypatch):
    file = write("config.yaml", one("paths: [{path: /dev/kvm}]"))
    assert [entry.name for entry in Source(config=file).load()] == ["thing.a.b"]
    monkeypatch.setenv("DOMAIN", "c.d")
    assert [entry.name for entry in Source(config=file).load()] == ["thing.c.d"]
    assert [entry.name for entry in Source(None, file, (FUSE,), "e.f").load()] == ["fuse.e.f"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (one("paths: [{path: /dev/a, type: Mont}]"), "5: this group is not offered: type 'Mont'"),
        (one("paths: [{path: /dev/bus/usb/001/}]"), "5: thing gives a pod a whole USB bus"),
        (one("usb: [{vendor: 1a6e}]"), "5: this matches only 1a6e:0000"),
        (one("paths: [{path: /dev/a, mountpth: /b}]"), "5: the key 'mountpth' has no effect here; did you mean"),
        (one("{}") + "    count: 3\n", "6: the key 'count' has no effect here; it belongs in a group"),
        (one("{}") + "  - name: thing\n", "6: 'thing' is also at devlet.yaml:3"),
        (one("{}") + "log-level: debug\n", "6: log-level has no effect in the file; pass it as --log-level"),
        ("- devicematch: ^snd$\n", "1: '^snd$' offers nothing"),
    ],
)
def test_trap_loads_with_a_warning(load, content, expected):
    [entry] = load(content)
    [warning] = entry.warnings
    assert warning.startswith(f"devlet.yaml:{expected}")


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("devices:\n  # - name: tpu\n", 1, "no devices are listed (are all commented out?)"),
        ("devices: {name: a}", 1, "devices is not a list"),
        ("devices:\n- name: A\n", 2, "cannot be a resource's name"),
        ("devices:\n- fuse\n", 2, "use a mapping"),
        ("devices:\n- groups: []\n", 2, "name is missing"),
        (f"devices: [{FUSE}]\ndomain: A_B", 2, "cannot be a domain"),
        (f"devices: [{FUSE}]\ndomain: [a]", 2, "use text"),
        (one("paths: [{path: /dev/a}]\n        usb: [{vendor: a}]"), 6, "both 'paths' and 'usb'"),
        (one("usb:\n        - vendor: 12345"), 6, "is no USB ID"),
        (one("paths:\n        - path: '/dev/tty[0'"), 6, "is no valid glob"),
        (one("paths:\n        - path: ttyUSB0"), 6, "is no absolute path"),
        (one("paths:\n        - path: /dev/a\n          permissions: x"), 7, "letters from 'rwm'"),
        (one("count: 10001"), 5, "at most 10000"),
        (one("count: 1\n        Count: 2"), 6, "is given again"),
        ("- devicematch: a\n- devicematch: (a\n", 2, "no valid regular expression"),
        ("- devicematch: (a*)*b\n", 1, "repeats too much"),
        ("- devicematch: a\n  nummaxdevices: -1\n", 2, "at least 0"),
        ("- nummaxdevices: 1\n", 1, "devicematch is missing"),
    ],
)
def test_bad_file_is_refused_with_line_and_cause(refusal, content, line, cause):
    message = refusal(content)
    assert message.startswith(f"devlet.yaml:{line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "--device #2:1: this is not one device"),
        ("/dev/fuse", "--device #2:1: this is not one device"),
        ("name: ab\nname: cd", "--device #2:2: the key 'name' is already on line 1"),
        ("name: ab\ngroups:\n- count: many", "--device #2:3: groups[0].count is 'many'"),
    ],
)
def test_bad_flag_is_refused_with_its_number(text, expected):
    with pytest.raises(ConfigError) as caught:
        Source(devices=(FUSE, text)).load()
    assert str(caught.value).startswith(expected)


def test_flags_are_refused_beside_other_config(write):
    own = write("devlet.yaml", "drivers: [{type: mock, name: a.b, resources: {x: {}}}]")
    for source in (Source(None, own, (FUSE,)), Source(None, own, (), "a.b"), Source("a:B", None, (FUSE,))):
        with pytest.raises(ConfigError, match=r"--d.*leave"):
            source.load()


def test_own_format_does_not_import_these(write):
    file = write("devlet.yaml", "drivers: [{type: mock, name: a.b, resources: {x: {}}}]")
    code = f"import sys, devlet.cli.app, devlet.config; devlet.config.load_config('{file}'); print(*sys.modules)"
    assert "compatible" not in subprocess.check_output([sys.executable, "-c", code], text=True)
