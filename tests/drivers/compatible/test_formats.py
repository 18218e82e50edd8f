"""Loading the config of other device plugins."""

import json
import subprocess
import sys

import pytest
import yaml

from devlet.config.source import Source
from devlet.model.errors import ConfigError
from tests.config.conftest import assert_names
from tests.drivers.compatible.samples import GITOPS, SMARTER, USB, from_flags

FUSE = "{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}"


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
    assert from_flags(flag, domain="a.b")[0].warnings == ()


def test_flags_beat_the_variable_which_beats_the_file(write, monkeypatch):
    file = write("config.yaml", one("paths: [{path: /dev/kvm}]"))
    assert [entry.name for entry in Source(config=file).load()] == ["thing.a.b"]
    monkeypatch.setenv("DOMAIN", "c.d")
    assert [entry.name for entry in Source(config=file).load()] == ["thing.c.d"]
    monkeypatch.setenv("DEVLET_DOMAIN", "d.e")
    assert [entry.name for entry in Source(config=file).load()] == ["thing.d.e"]
    assert [entry.name for entry in from_flags(FUSE, domain="e.f", config=file)] == ["fuse.e.f"]


@pytest.mark.parametrize(
    ("content", "line", "named"),
    [
        (one("paths: [{path: /dev/a, type: Mont}]"), 5, ["'Mont'", "/dev/a"]),
        (one("paths: [{path: /dev/bus/usb/001/}]"), 5, ["thing", "USB bus"]),
        (one("usb: [{vendor: 1a6e}]"), 5, ["1a6e:0000"]),
        (one("paths: [{path: /dev/a, mountpth: /b}]"), 5, ["'mountpth'", "'mountPath'"]),
        (one("{}") + "    count: 3\n", 6, ["'count'", "group"]),
        (one("{}") + "  - name: thing\n", 6, ["'thing'", "devlet.yaml:3"]),
        (one("{}") + "log-level: debug\n", 6, ["--log-level"]),
        ("- devicematch: ^snd$\n", 1, ["'^snd$'", "nummaxdevices"]),
    ],
)
def test_likely_mistake_loads_with_a_warning(load, content, line, named):
    [entry] = load(content)
    [warning] = entry.warnings
    assert_names(warning, f"devlet.yaml:{line}", named)


@pytest.mark.parametrize(
    ("content", "line", "named"),
    [
        ("devices:\n  # - name: tpu\n", 1, ["'devices:'", "commented"]),
        ("domain: a.b\n# devices:\n", 1, ["'devices:'", "commented"]),
        ("# devices:\n", 1, ["empty", "another plugin"]),
        ("[]", 1, ["empty", "another plugin"]),
        ("devices:\n- {type: mock, name: a.b}\n", 1, ["'drivers:'", "'devices:'"]),
        (f"drivers:\n- {FUSE}\n", 2, ["'drivers:'", "'devices:'"]),
        ("devices: {name: a}", 1, ["devices", "a list"]),
        ("devices:\n- name: A\n", 2, ["devices[0].name", "'A'"]),
        ("devices:\n- fuse\n", 2, ["devices[0]", "'fuse'", "mapping"]),
        ("devices:\n- groups: []\n", 2, ["devices[0].name", "missing"]),
        (f"devices: [{FUSE}]\ndomain: A_B", 2, ["'A_B'", "domain"]),
        (f"devices: [{FUSE}]\ndomain: [a]", 2, ["domain", "text"]),
        (one("paths: [{path: /dev/a}]\n        usb: [{vendor: a}]"), 6, ["'paths'", "'usb'"]),
        (one("usb:\n        - vendor: 12345"), 6, ["usb[0].vendor", "'12345'"]),
        (one("paths:\n        - path: '/dev/tty[0'"), 6, ["paths[0].path", "'[0'", "glob"]),
        (one("paths:\n        - path: ttyUSB0"), 6, ["'ttyUSB0'", "absolute"]),
        (one("paths:\n        - path: /dev/a\n          permissions: x"), 7, ["permissions", "'x'", "'rwm'"]),
        (one("count: 10001"), 5, ["count", "'10001'", "10000"]),
        (one("count: 1\n        Count: 2"), 6, ["groups[0].count", "'Count'"]),
        ("- devicematch: a\n- devicematch: (a\n", 2, ["[1].devicematch", "(a"]),
        ("- devicematch: a\n  nummaxdevices: -1\n", 2, ["nummaxdevices", "'-1'"]),
        ("- nummaxdevices: 1\n", 1, ["devicematch", "missing"]),
        ("pluginName: a\nresourceName: toy", 2, ["'toy'", "resource"]),
        ("pluginName: a\nresourceName: kubernetes.io/toy", 2, ["'kubernetes.io/toy'", "reserves"]),
        ("pluginName: a\nnumberDevicesOnNode: two", 2, ["numberDevicesOnNode", "'two'"]),
        ("pluginName: a\ndeviceIdPrefix: a", 2, ["'deviceIdPrefix'", "'deviceIDPrefix'"]),
        ("pluginName: a\nenvPrefix: A=B", 2, ["envPrefix", "'A=B'"]),
    ],
)
def test_bad_file_is_refused_with_line_and_cause(refusal, content, line, named):
    assert_names(refusal(content), f"devlet.yaml:{line}", named)


@pytest.mark.parametrize(
    ("text", "line", "named"),
    [
        ("", 1, ["one device"]),
        ("/dev/fuse", 1, ["one device"]),
        ("name: ab\nname: cd", 2, ["'name'", "line 1"]),
        ("name: ab\ngroups:\n- count: many", 3, ["groups[0].count", "'many'"]),
    ],
)
def test_bad_flag_is_refused_with_its_number(text, line, named):
    with pytest.raises(ConfigError) as caught:
        from_flags(FUSE, text)
    assert_names(str(caught.value), f"--device #2:{line}", named)


def test_flags_go_with_an_empty_file(write):
    assert [entry.name for entry in from_flags(FUSE, domain="a.b", config=write("c.yaml", "# none\n"))] == ["fuse.a.b"]


def test_flags_share_the_limits_of_one_file():
    with pytest.raises(ConfigError, match="over 50000 values"):
        from_flags(*[f"{{name: ab, x-a: &a {[1] * 100}, x-b: [{'*a, ' * 100}]}}"] * 6)


@pytest.mark.parametrize("flag", ["--device", "--domain"])
def test_flags_are_refused_beside_other_config(write, flag):
    own = write("devlet.yaml", "drivers: [{type: mock, name: a.b, resources: {x: {}}}]")
    for source in ({"config": own}, {"config": write("smarter.yaml", SMARTER)}, {"driver": "a:B"}):
        with pytest.raises(ConfigError, match=f"{flag} "):
            Source(**source, flags={flag: [FUSE]}).load()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GITOPS, {"generic", "generic_config"}),
        (SMARTER, {"smarter", "re2"}),
        ("resourceName: a.b/c", {"simple"}),
    ],
    ids=["generic", "smarter", "simple"],
)
def test_one_format_imports_no_other_reader_and_no_other_driver(write, text, expected):
    code = f"import sys, devlet.config; devlet.config.load_config('{write('c.yaml', text)}'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    last_names = {name.removeprefix("devlet.drivers.compatible.") for name in loaded}
    assert last_names & {"generic", "generic_config", "smarter", "re2", "simple", "conversion"} == expected
    assert {name.split(".")[2] for name in loaded if name.startswith("devlet.drivers.")} == {"compatible"}
