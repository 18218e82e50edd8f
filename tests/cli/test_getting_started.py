"""docs/getting-started.md on a simulated node. tests/node/test_getting_started.py follows it on a real one."""

import os

import pytest
import yaml

from devlet.sim import Request
from tests.getting_started import FILES, missing, steps


@pytest.fixture(autouse=True)
def saved_config_and_fuse(node, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "devlet.yaml").write_text(FILES["devlet.yaml"])
    node.path("/dev").mkdir(exist_ok=True)
    os.mkfifo(node.path("/dev/fuse"))


async def test_devices_prints_what_the_page_shows(node, devlet):
    for line in ("devlet devices", "devlet devices --config devlet.yaml"):
        shown = dict(steps())[line]
        finished = await devlet(*line.split()[1:], f"--host-root={node.folder}")
        assert shown
        assert (finished.status, missing(shown, finished.out)) == (0, [])


async def test_manifests_have_the_class_that_the_claim_names(devlet):
    [line] = (line for line, _ in steps() if line.startswith("devlet manifests"))
    objects = yaml.safe_load_all((await devlet(*line.partition(" > ")[0].split()[1:])).out)
    claim, _ = yaml.safe_load_all(FILES["by-claim.yaml"])
    [request] = claim["spec"]["devices"]["requests"]
    classes = [each["metadata"]["name"] for each in objects if each["kind"] == "DeviceClass"]
    assert classes == [request["exactly"]["deviceClassName"]]


async def test_both_pods_get_the_device_and_status_prints_what_the_page_shows(node, devlet, tmp_path):
    [container] = yaml.safe_load(FILES["by-limit.yaml"])["spec"]["containers"]
    await node.start_agent_from(tmp_path / "devlet.yaml")

    by_limit = await node.run_pod("by-limit", limits=container["resources"]["limits"])
    by_claim = await node.run_pod("by-claim", claims=[node.claim(Request("devices.example.com", "fuse"), name="fuse")])

    assert list(by_limit.main.device_nodes) == list(by_claim.main.device_nodes) == ["/dev/fuse"]
    while_held, _ = (shown for line, shown in steps() if line.endswith("devlet status"))
    assert missing(while_held, (await devlet("status", f"--host-root={node.folder}")).out) == []
