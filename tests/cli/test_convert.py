import fnmatch
import re
import socket
from pathlib import Path

import pytest
import yaml

from devlet.config import load_config
from devlet.drivers.compatible.globs import as_python_glob, compile_part
from tests.cli.test_run import get
from tests.drivers.compatible.samples import GITOPS, SERIAL_DEVICES, SMARTER, USB, counts, furnish, nodes_of

GROUPS = """\
devices:
  - name: capture
    groups:
      - paths:
          - {path: /dev/snd/controlC0, mountPath: /dev/audio/, permissions: r}
          - {path: /dev/snd/pcmC0D0c}
          - {path: /dev/snd/absent, optional: true}
          - {path: /dev/dri, type: Mount, mountPath: /gpu, readOnly: true}
  - name: serial
    groups:
      - paths:
          - {path: "/dev/ttyUSB[^a-z]", mountPath: /dev/modem}
          - {path: /dev/net/tun, limit: 10}
  - name: playback
    groups:
      - paths: [{path: /dev/snd/controlC0}, {path: /dev/bus/usb/001/002}]
  - name: files
    groups:
      - {count: 2, paths: [{path: /dev/dri, type: Mount}]}
"""
SERIAL_FLAGS = ["--domain=squat.ai", "--device", SERIAL_DEVICES[0], f"--device={SERIAL_DEVICES[1]}"]
SERIAL_FLAGS += ["--device", SERIAL_DEVICES[2]]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="old.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.fixture
def converted(devlet, saved):
    async def convert(*arguments):
        result = await devlet("convert", *arguments)
        assert result.status == 0, result.err
        return saved(result.out, "new.yaml")

    return convert


@pytest.fixture
def served(make_node):
    async def serve(file):
        node = await make_node()
        furnish(node.machine)
        await node.start_agent(*load_config(file))
        return node

    return serve


def own_env(pod):
    """The `host` driver adds KubeVirt's variable for a USB device, which the other plugins do not."""
    return {name: value for name, value in pod.main.env.items() if not name.startswith("USB_RESOURCE_")}


async def offers(node):
    """For each resource, its count and what a pod gets for each of up to two."""
    found = {}
    for resource in list(node.device_plugins.devices):
        if count := len(node.healthy(resource)):
            pods = [await node.run_pod(limits={resource: 1}) for _ in range(min(count, 2))]
            gets = [(sorted(p.main.device_nodes.items()), sorted(p.main.mounts.items()), own_env(p)) for p in pods]
            found[resource] = count, sorted(gets, key=str)
    return found


@pytest.mark.parametrize("text", [GITOPS, GROUPS, SMARTER], ids=["gitops", "groups", "smarter"])
async def test_counts_and_what_containers_get_stay_the_same(saved, converted, served, text):
    before = await served(saved(text))
    new = await converted("--config", saved(text), "--host-root", before.folder)
    after = await served(new)

    expected = await offers(before)
    assert len(expected) >= 3
    assert await offers(after) == expected
    assert "# Device IDs differ" in new.read_text()


async def test_usb_matches_become_a_device_each(saved, converted, served):
    new = await converted("--config", saved(USB))
    node = await served(new)

    assert counts(node) == {"vision-stick": 1, "bench-uart": 1, "aircraft-sdr": 1, "label-printers": 2}
    assert len(nodes_of(await node.run_pod(limits={"devic.es/label-printers": 1}))) == 1
    assert "# Each USB match is a device of its own" in new.read_text()
    resources = yaml.safe_load(new.read_text())["drivers"][0]["resources"]
    assert resources["bench-uart"] == {"usb": {"vendor": "0403", "product": "6001"}}


async def test_overlap_ends_with_one_holder_for_each_stick(converted, served):
    new = await converted(*SERIAL_FLAGS)
    node = await served(new)

    assert counts(node) == {"mesh-radio": 1, "meter": 1, "any-serial": 0}
    assert nodes_of(await node.run_pod(limits={"squat.ai/meter": 1})) == {"/dev/ttyUSB0": "/dev/ttyUSB1"}
    assert "offered by the first alone" in new.read_text()


@pytest.mark.parametrize(
    ("first", "second", "warned"),
    [
        ("paths: [{path: /dev/absent}]", "paths: [{path: /dev/absent}]", ["two loses /dev/absent"]),
        ("paths: [{path: '/dev/abs*'}]", "paths: [{path: /dev/absent}]", ["two loses /dev/absent"]),
        ("paths: [{path: /dev/dri}]", "paths: [{path: /dev/dri/card0}]", ["two loses", "two goes from 1 to 0"]),
        ("usb: [{vendor: 1a6e, product: 089a}]", "usb: [{vendor: 1a6e, product: 089a}]", ["two loses the USB"]),
        ("paths: [{path: /dev/ttyUSB1}]", "paths: [{path: /dev/ttyUSB-meter}]", ["two goes from 1 to 0"]),
        ("count: 2, paths: [{path: /dev/dri}]", "count: 2, paths: [{path: /dev/dri}]", []),
    ],
)
async def test_resource_that_loses_devices_is_named(node, devlet, saved, first, second, warned):
    furnish(node.machine)
    node.machine.make_fifos()
    old = f"domain: a.io\ndevices: [{{name: one, groups: [{{{first}}}]}}, {{name: two, groups: [{{{second}}}]}}]"
    result = await devlet("convert", "--config", saved(old), "--host-root", node.folder)
    lines = result.err.splitlines()
    assert (result.status, len(lines)) == (0, len(warned)), result.err
    assert all(words in line for words, line in zip(warned, lines, strict=True))


@pytest.mark.parametrize("command", [["devices"], ["convert"], ["manifests", "--image=a"]], ids=lambda each: each[0])
async def test_other_commands_take_a_daemonsets_old_arguments(devlet, command):
    old = ["--log-level=warn", "--listen", ":8080", "--plugin-directory=/var/lib/kubelet/device-plugins"]
    result = await devlet(*command, *SERIAL_FLAGS, *old)
    assert (result.status, "squat.ai" in result.out) == (0, True), result.err


async def test_simple_device_plugin_becomes_the_mock(saved, converted, served):
    node = await served(await converted("--config", saved("resourceName: a.example/widget\nnumberDevicesOnNode: 3")))
    assert len(node.healthy("a.example/widget")) == 3


@pytest.mark.parametrize(
    ("text", "status", "cause"),
    [
        ("resourceName: a.example/widget\nenvPrefix: W", 1, "keep this file"),
        ("drivers: [{type: mock, name: a.b, resources: {x: {}}}]", 2, "own format already"),
        ("devices: [{name: empty}]", 1, "nothing is left to convert"),
        ("devices: [{name: all, groups: [{paths: [{path: /}]}]}]", 1, "the result would not load"),
        ("devices:", 2, "no devices are listed"),
    ],
)
async def test_what_cannot_be_converted_prints_no_config(devlet, saved, text, status, cause):
    result = await devlet("convert", "--config", saved(text))
    assert (result.status, result.out) == (status, "")
    assert cause in result.err


@pytest.mark.parametrize("glob", ["a[^b]", "a[!b]", "a[!]", r"a\*", r"a[\]\-b]", "a**", r"a\\", "a[a-c]"])
def test_converted_glob_matches_the_same_names(glob):
    names = [f"a{symbol}" for symbol in "abz!*]-\\^"]
    assert fnmatch.filter(names, as_python_glob(glob)) == [n for n in names if compile_part(glob).fullmatch(n)]


async def test_run_takes_a_daemonsets_old_arguments(node, start_devlet):
    furnish(node.machine)
    old = ["--log-level=warn", "--plugin-directory", "/var/lib/kubelet/device-plugins/"]
    await start_devlet("run", *node.flags(), *SERIAL_FLAGS, *old)

    await node.until(lambda: counts(node) == {"mesh-radio": 1, "meter": 1, "any-serial": 3}, 30)


async def test_edit_of_an_imported_file_is_served_without_disturbing_a_holder(node, start_devlet, saved):
    furnish(node.machine)
    file = saved(GITOPS)
    await start_devlet("run", *node.flags(), "--config", file)
    await node.until(lambda: counts(node) == {"tunnel": 1000, "transcode": 4, "any-usb": 1}, 30)
    pod = await node.run_pod(limits={"devic.es/transcode": 1})

    added = "devices:\n  - {name: audio, groups: [{paths: [{path: /dev/snd}]}]}\n"
    saved(GITOPS.replace("devices:\n", added).replace("count: 4", "count: 6"), "next.yaml").replace(file)

    await node.until(lambda: counts(node) == {"audio": 1, "tunnel": 1000, "transcode": 6, "any-usb": 1}, 30)
    await node.restart_container(pod)
    assert sorted(nodes_of(pod)) == ["/dev/dri/card0", "/dev/dri/renderD128"]


async def test_run_reads_the_old_plugins_variables_only_with_its_config(node, start_devlet, devlet, saved):
    furnish(node.machine)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"DOMAIN": "a.io", "LISTEN": f"127.0.0.1:{port}", "LOG_LEVEL": "none", "PLUGIN_DIRECTORY": "/elsewhere"}
    env["DEVLET_DEVICE_PLUGIN_DIR"] = "/var/lib/kubelet/device-plugins"
    old = await start_devlet("run", *node.flags(), "--config", saved(GITOPS), env=env)
    own = saved("drivers: [{type: mock, name: b.io, resources: {gpu: {}}}]", "own.yaml")
    await start_devlet("run", *node.flags(), "--config", own, env={"LISTEN": "bad", "LOG_LEVEL": "bad"})

    await node.until(lambda: node.healthy("a.io/tunnel") and node.healthy("b.io/gpu"), 30)
    assert (await get(port, "/health"))[0] == 200
    old.terminate()
    assert (await old.communicate())[1] == b""
    refused = await devlet("run", *node.flags(), "--config", saved(GITOPS), env={"LOG_LEVEL": "loud"})
    assert (refused.status, "$LOG_LEVEL" in refused.err) == (2, True)


def test_configs_in_the_guide_load(saved):
    docs = Path(__file__).parents[2] / "docs"
    guide = (docs / "migrating.md").read_text() + (docs / "compatibility.md").read_text()
    _pod_spec, *configs = re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL)
    domains = [load_config(saved(text))[0].domain for text in configs]
    assert domains == ["nvidia.com", "gpu.example.com", "smarter-devices", "example.com", "volumes.brightbox.com"]
