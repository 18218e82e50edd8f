import pytest

from devlet.agent.dryrun import DryHost
from devlet.drivers.compatible.smarter import compile_search
from devlet.sim import Machine
from tests.drivers.compatible.samples import SMARTER, counts, furnish, nodes_of


async def test_each_match_is_a_resource_with_numbered_ids(node, load):
    furnish(node.machine)
    await node.start_agent(*load(SMARTER))

    assert counts(node) == {"snd": 20, "ttyUSB0": 1, "ttyUSB1": 1, "net_tun": 3}
    assert sorted(node.healthy("smarter-devices/net_tun")) == ["0", "1", "2"]
    pod = await node.run_pod(limits={"smarter-devices/snd": 1, "smarter-devices/ttyUSB1": 1})
    assert nodes_of(pod) == {path: path for path in ("/dev/snd/controlC0", "/dev/snd/pcmC0D0c", "/dev/ttyUSB1")}
    assert {given.permissions for given in pod.main.device_nodes.values()} == {"rw"}

    node.machine.write("/dev/gpiomem")
    await node.until(lambda: counts(node).get("gpiomem") == 40)


async def test_nvidia_gpu_sets_its_variable(node, load):
    node.machine.folder("/sys/devices/gpu.0")
    await node.start_agent(*load("- {devicematch: nvidia-gpu, nummaxdevices: 2}"))

    pod = await node.run_pod(limits={"smarter-devices/nvidia-gpu0": 1})

    assert (pod.main.env, pod.main.device_nodes) == ({"NVIDIA_VISIBLE_DEVICES": "0"}, {})


async def test_later_rule_wins_and_shared_memory_is_not_searched(node, load, caplog):
    furnish(node.machine)
    node.machine.link("/dev/shm/ttyUSB0", "/dev/null")
    await node.start_agent(*load("[{devicematch: 'USB[01]', nummaxdevices: 1}, {devicematch: USB1, nummaxdevices: 2}]"))

    assert counts(node) == {"ttyUSB0": 1, "ttyUSB1": 2}
    assert "ttyUSB1 is matched twice" in caplog.text


def test_rules_that_offer_nothing_say_why(tmp_path, load):
    machine = Machine(tmp_path / "host", "/var/lib/kubelet")
    for number in range(300):
        machine.write(f"/dev/tty{number}")
    rules = ("^tty", "/dev/tty1", "^tty7$")
    [entry] = load("".join(f"- {{devicematch: {rule}, nummaxdevices: 1}}\n" for rule in rules))
    driver = entry.driver()
    driver.settings, driver.host = entry.settings, DryHost("node", machine.root, "/")

    broad, absolute, device = driver.discover()

    assert "300 matches make over 256 resources" in broad.reason
    assert "leave out '/dev/'" in absolute.reason
    assert device.resource == "tty7"


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("^i2c-[[:digit:]]+$", "i2c-10"),
        (r"^(ttyUSB\d+|ttyACM\d+|video\d+|i2c-\d+|spidev\d+\.\d+)\z", "spidev0.1"),
        ("^serial/by-id/usb-.*Zigbee.*-if00.*$", "serial/by-id/usb-A_Zigbee_1-if00-port0"),
        ("(?i)^bus/USB/[0-9]{3}/[0-9]{3}$", "bus/usb/001/002"),
        (r"^\pL+\d$", "video0"),
        ("^(?:dri/)?(card)+[][0]$", "dri/card0"),
    ],
)
def test_go_patterns_match(pattern, name):
    assert compile_search(pattern)(name.encode())
    assert not compile_search(pattern)(b"null")


@pytest.mark.parametrize("pattern", ["(a+)+$", "(a|a)*b", ".*.*.*.*.*.*.*.*x"])
def test_pattern_that_would_backtrack_for_ever_is_answered(pattern):
    assert not compile_search(pattern)(b"a" * 250 + b"!")


def test_name_that_is_not_utf_8_is_matched():
    assert compile_search("^tty")(b"tty\xff")


@pytest.mark.parametrize("pattern", [r"(a)\1", "(?=a)", "a{9999}", "*a", "(\u00e9"])
def test_invalid_pattern_is_refused_and_re2_prints_nothing(pattern, capfd):
    with pytest.raises(ValueError, match=r"^devicematch: "):
        compile_search(pattern)
    assert capfd.readouterr() == ("", "")
