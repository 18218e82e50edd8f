import pytest

from devlet.config import load_config
from devlet.model.errors import ConfigError


@pytest.fixture
def load_as_in_the_pod(tmp_path_factory):
    def load(printed):
        folder = tmp_path_factory.mktemp("pod")
        for key, text in printed.one("ConfigMap")["data"].items():
            (folder / key).write_text(text)
        return load_config(folder / "devlet.yaml")

    return load


def test_config_travels_as_it_was_written(manifests):
    config = "# ünï: $(HOME) \n---\ndrivers:\n- {type: host,\tname: a.io, resources: {z: {usb: {vendor: 0403}}}}\n\n"
    assert manifests(config=config).one("ConfigMap")["data"] == {"devlet.yaml": config}


@pytest.mark.parametrize("file", ["cards.py", "./cards.py", "deep/down/cards.py"])
def test_single_file_driver_loads_from_the_configmap(manifests, driver, tmp_path, load_as_in_the_pod, file):
    printed = manifests(driver(file=file))
    assert printed.one("ConfigMap")["data"]["cards.py"] == (tmp_path / file).read_text()
    assert [entry.name for entry in load_as_in_the_pod(printed)] == ["cards.example.com"]


def test_only_a_drivers_path_changes_in_the_config(manifests, driver, tmp_path, load_as_in_the_pod):
    driver(file="lib/cards.py")
    config = f"""# é lib/cards.py:Cards
drivers:
  - type: &cards lib/cards.py:Cards  # kept
  - {{type: *cards, name: b.io}}
  - name: c.io
    type: >-
      {tmp_path}/lib/cards.py:Cards
    api: dra
"""
    printed = manifests(config=config)
    expected = config.replace("&cards lib/cards.py:Cards", '&cards "cards.py:Cards"')
    expected = expected.replace(f">-\n      {tmp_path}/lib/cards.py:Cards", '"cards.py:Cards"')
    assert printed.one("ConfigMap")["data"]["devlet.yaml"] == expected
    assert [entry.name for entry in load_as_in_the_pod(printed)] == ["cards.example.com", "b.io", "c.io"]


def test_files_that_a_driver_imports_travel_with_it_and_no_others(manifests, driver, tmp_path):
    (tmp_path / "near_sdk.py").write_text("def later():\n    from near_wire import x\n")
    for name in ("near_wire.py", "unused.py", "json.py"):
        (tmp_path / name).write_text("")
    printed = manifests(driver(head="import json, near_sdk"))
    assert list(printed.one("ConfigMap")["data"]) == ["devlet.yaml", "cards.py", "near_sdk.py", "near_wire.py"]


def test_installed_driver_does_not_travel(manifests):
    printed = manifests("devlet.drivers.volumes:Volumes")
    assert list(printed.one("ConfigMap")["data"]) == ["devlet.yaml"]


def test_package_beside_a_driver_needs_an_image(manifests, driver, tmp_path):
    (tmp_path / "near_package").mkdir()
    (tmp_path / "near_package/__init__.py").write_text("")
    with pytest.raises(ConfigError, match=r"cards\.py .*near_package.*module:Class"):
        manifests(driver(head="import near_package"))


def test_two_drivers_with_one_file_name_are_refused(manifests, driver):
    first, second = driver(file="a/cards.py"), driver(file="b/cards.py")
    with pytest.raises(ConfigError, match=r"b/cards\.py .*a/cards\.py"):
        manifests(config=f"drivers: [{{type: '{first}'}}, {{type: '{second}', name: b.io}}]")


@pytest.mark.parametrize(
    ("options", "message"), [({"file": "my cards.py"}, "my cards.py: .*ConfigMap"), ({"head": "#" * 2**20}, "1 MiB")]
)
def test_file_that_no_configmap_can_hold_is_refused(manifests, driver, options, message):
    with pytest.raises(ConfigError, match=message):
        manifests(driver(**options))


def exec_config(*commands):
    entries = (f"- {{type: exec, name: d{n}.io, command: [{command}]}}\n" for n, command in enumerate(commands))
    return f"drivers:\n{''.join(entries)}"


@pytest.mark.parametrize("path", ["./cards.sh", "./bin/cards.sh"])
def test_script_travels_beside_the_config(manifests, tmp_path, load_as_in_the_pod, path):
    (tmp_path / "bin").mkdir()
    (tmp_path / path).write_text('echo "$(HOME)" ü\n')
    printed = manifests(config=exec_config(f"sh, {path}", path))

    assert printed.one("ConfigMap")["data"]["cards.sh"] == 'echo "$(HOME)" ü\n'
    assert [entry.settings.command for entry in load_as_in_the_pod(printed)] == [("sh", "./cards.sh"), ("./cards.sh",)]


@pytest.mark.parametrize(("size", "volume"), [(1, "projected"), (2**17, "configMap")])
def test_script_can_be_run_from_either_kind_of_volume(manifests, tmp_path, size, volume):
    (tmp_path / "cards.sh").write_text("#" * size)
    assert manifests(config=exec_config("./cards.sh")).pod["volumes"][0][volume]["defaultMode"] == 0o755


def test_program_of_the_image_does_not_travel(manifests):
    printed = manifests(config=exec_config("/bin/sh", "cards-driver"))
    assert list(printed.one("ConfigMap")["data"]) == ["devlet.yaml"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cards", None, r"config\.yaml:2: .*cards is not a file"),
        ("cards", b"\x7fELF\0", "cards: .*text.*image"),
        ("cards", "ü".encode() * 2**20, "cards: .*1 MiB"),
        ("devlet.yaml", b"true", "devlet.yaml: .*rename"),
    ],
    ids=["missing", "compiled", "large", "named like the config"],
)
def test_script_that_cannot_travel_is_refused(manifests, tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        manifests(config=exec_config(f"./{name}"))


def test_private_key_is_not_published_even_if_it_is_listed(manifests, tmp_path):
    (tmp_path / "client.pem").write_text("-----BEGIN EC PRIVATE KEY-----\r\nAAAA\r\n-----END EC PRIVATE KEY-----\r\n")
    with pytest.raises(ConfigError, match=r"client\.pem: .*private key"):
        manifests(config=exec_config("cards-driver], files: [./client.pem"))


@pytest.mark.parametrize(
    "command",
    ["cards-driver, ./token", "./cards.sh, ./token", "sh, ./cards.sh, --key, ./token", "python3, -mcards, ./token"],
)
def test_argument_that_may_be_a_secret_is_not_published(manifests, tmp_path, command):
    for name in ("cards.sh", "token"):
        (tmp_path / name).write_text("text")
    with pytest.raises(ConfigError, match=r"config\.yaml:2: .*\./token.*files"):
        manifests(config=exec_config(command))


def test_listed_files_travel(manifests, tmp_path, load_as_in_the_pod):
    (tmp_path / "data").mkdir()
    for name in ("cards.sh", "lib.sh", "data/table"):
        (tmp_path / name).write_text(name)
    printed = manifests(config=exec_config("/bin/bash, ./cards.sh, ./data/table], files: [./data/table, ./lib.sh"))

    assert list(printed.one("ConfigMap")["data"]) == ["devlet.yaml", "cards.sh", "lib.sh", "table"]
    assert load_as_in_the_pod(printed)[0].settings.command == ("/bin/bash", "./cards.sh", "./table")


def test_file_that_travels_is_the_one_that_the_program_would_open(manifests, tmp_path):
    (tmp_path / "release/bin").mkdir(parents=True)
    (tmp_path / "bin").symlink_to("release/bin")
    (tmp_path / "release/cards.sh").write_text("meant")
    (tmp_path / "cards.sh").write_text("other")
    assert manifests(config=exec_config("./bin/../cards.sh")).one("ConfigMap")["data"]["cards.sh"] == "meant"
