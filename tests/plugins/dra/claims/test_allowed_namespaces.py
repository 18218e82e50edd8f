"""The node's own refusal of claims from other namespaces, with no admission policy before it."""

import pytest
import yaml

import devlet
from devlet.agent.dryrun import dry_run
from devlet.agent.host import NodeHost
from devlet.config import entry_for
from devlet.model.namespaces import RESTRICTED_LABEL
from devlet.platform.root import HostRoot
from devlet.sim import PodFailure, Request

NAME = "home.example.com"


class Disks(devlet.Driver):
    name = NAME
    requires_allowed_namespaces = True

    def discover(self):
        return [devlet.Device(id, id, edits=devlet.Edits(env={"DISK": id})) for id in ("one", "two")]


@pytest.fixture
def config(tmp_path, node):
    node.machine.write("/dev/null", "")

    def write(allowed):
        entry = {"type": "mock", "name": NAME, "resources": {"lock": {"count": 2}, "plug": {}}}
        (tmp_path / "new").write_text(yaml.safe_dump({"drivers": [{**entry, "allowedNamespaces": allowed}]}))
        return (tmp_path / "new").replace(tmp_path / "devlet.yaml")

    return write


def run(node, namespace, request):
    return node.run_pod(namespace=namespace, claims=[node.claim(request, namespace=namespace)])


def is_labelled(node):
    return all(RESTRICTED_LABEL in each["metadata"].get("labels", {}) for each in node.slices(NAME))


@pytest.mark.parametrize("asked", [Request(NAME, "lock"), Request(NAME, all=True)], ids=["own-class", "broad-class"])
async def test_claim_of_another_namespace_is_refused_and_takes_nothing(node, config, asked):
    await node.start_agent_from(config({"lock": ["home-*"]}))

    with pytest.raises(PodFailure, match=r"guest.*lock.*allowedNamespaces"):
        await run(node, "guest", asked)

    assert not node.cdi_files()
    assert len(node.healthy(f"{NAME}/lock")) == 2


async def test_listed_namespace_and_admin_access_get_the_device_and_others_get_open_ones_first(node, config):
    await node.start_agent_from(config({"lock": ["home-*"]}))

    assert (await run(node, "guest", Request(NAME))).main.env["MOCK_PLUG"] == "plug-0"
    assert (await run(node, "home-1", Request(NAME, "lock"))).main.env["MOCK_LOCK"] == "lock-0"
    await run(node, "monitoring", Request(NAME, "lock", admin=True))


async def test_edit_applies_in_place_and_a_holder_keeps_its_device_across_a_reboot(node, config):
    await node.start_agent_from(config({}))
    holder = await run(node, "guest", Request(NAME, "lock"))
    registrations = len(node.device_plugins.registrations)
    assert not is_labelled(node)

    file = config({"lock": ["home"]})
    await node.until(lambda: is_labelled(node))
    with pytest.raises(PodFailure, match=r"guest.*lock.*allowedNamespaces"):
        await run(node, "guest", Request(NAME, "lock"))
    assert len(node.device_plugins.registrations) == registrations

    await node.reboot()
    await node.start_agent_from(file)
    assert (await node.sync_pod(holder)).main.env["MOCK_LOCK"] == "lock-0"
    config({})
    await node.until(lambda: not is_labelled(node))


async def test_driver_that_requires_a_list_offers_only_what_is_listed_and_says_what_to_add(node, caplog):
    entry = entry_for(Disks, allowedNamespaces={"one": ["home"], "tow": ["home"]})
    await node.start_agent(entry)
    report = await dry_run(entry, NodeHost("node", HostRoot(node.path("/")), "/data"))

    assert list(node.published(NAME)) == list(report["resources"]) == ["one"]
    assert (node.healthy(f"{NAME}/one"), node.healthy(f"{NAME}/two")) == (["one"], [])
    [skipped] = report["skipped"]
    assert '"two": [NAMESPACE]' in skipped["reason"]
    assert skipped["reason"] in caplog.text
    assert any("'tow'" in warning for warning in report["warnings"])


@pytest.mark.parametrize("api", ["dra", "device-plugin"])
async def test_device_that_is_no_longer_listed_stays_with_its_holder_and_then_leaves_the_offer(node, api):
    await node.start_agent(entry_for(Disks, allowedNamespaces={"*": ["*"]}))
    pod = await (run(node, "a", Request(NAME, "one")) if api == "dra" else node.run_pod(limits={f"{NAME}/one": 1}))
    await node.stop_agent()

    await node.start_agent(Disks)
    await node.restart_container(pod)
    assert pod.main.env["DISK"] == "one"

    await node.delete_pod(pod)
    await node.until(lambda: not node.published(NAME) and not node.healthy(f"{NAME}/one"))
