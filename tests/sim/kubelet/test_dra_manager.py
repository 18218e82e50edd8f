import json

import pytest

from devlet.sim import Container, PodFailure, Request

DRIVER = "example.com"


def claim_for(node, device="a"):
    return node.claim(Request(DRIVER, devices=[device]))


@pytest.mark.parametrize(
    ("version", "service"), [("1.31.4", "1.0.0"), ("1.33.4", "v1beta1.DRAPlugin"), ("1.34.3", "v1.DRAPlugin")]
)
async def test_each_release_calls_its_own_service(make_node, dra_plugin, version, service):
    node = await make_node(version)
    await dra_plugin(node)
    assert node.watcher.plugin(DRIVER).service == service
    assert (await node.run_pod(claims=[claim_for(node)])).main.env == {"device": "1"}


async def test_plugin_with_no_known_service_is_told_why_it_is_refused(node, dra_plugin):
    plugin = await dra_plugin(node, versions=["1.0.0"])
    assert not plugin.statuses[0].plugin_registered
    assert "1.0.0" in plugin.statuses[0].error
    with pytest.raises(PodFailure, match=f"FailedPrepareDynamicResources.*{DRIVER}"):
        await node.run_pod(claims=[claim_for(node)])


async def test_newest_instance_gets_the_calls_until_it_leaves(node, dra_plugin):
    old, new = await dra_plugin(node, "old.sock"), await dra_plugin(node, "new.sock")
    pod = await node.run_pod(claims=[claim_for(node)])
    new.server.unlink()
    await node.delete_pod(pod)
    assert (new.calls, old.calls) == (["prepare"], ["unprepare"])


async def test_shared_claim_is_prepared_for_the_first_pod_and_unprepared_after_the_last(node, dra_plugin):
    plugin, claim = await dra_plugin(node), claim_for(node)
    first, second = await node.run_pod(claims=[claim]), await node.run_pod(claims=[claim])
    await node.delete_pod(first)
    assert (plugin.calls, claim.devices) == (["prepare"], ["a"])
    await node.delete_pod(second)
    assert (plugin.calls, claim.devices) == (["prepare", "unprepare"], [])


async def test_claim_is_on_record_before_prepare_so_a_failed_one_is_unprepared(node, dra_plugin):
    plugin, claim = await dra_plugin(node), claim_for(node)
    pod = node.create_pod(claims=[claim])
    plugin.error = "jammed"
    with pytest.raises(PodFailure, match=r"FailedPrepareDynamicResources.*jammed"):
        await node.sync_pod(pod)
    [entry] = json.loads(json.loads(plugin.state_at_prepare)["Data"])["ClaimInfoStateList"]
    assert (entry["ClaimUID"], entry["PodUIDs"]) == (claim.uid, {pod.uid: {}})
    with pytest.raises(PodFailure, match=r"FailedUnprepareDynamicResources.*jammed"):
        await node.delete_pod(pod)
    plugin.error = ""
    await node.delete_pod(pod)
    assert plugin.calls == ["prepare", "unprepare", "unprepare"]


async def test_container_that_names_a_request_gets_only_its_devices(node, dra_plugin):
    await dra_plugin(node)
    claim = node.claim(Request(DRIVER, name="x", devices=["a"]), Request(DRIVER, name="y", devices=["b"]))
    pod = await node.run_pod(containers=[Container("one", claims=[(claim, "y")]), Container("all", claims=[claim])])
    assert (list(pod.given["one"].env), list(pod.given["all"].env)) == (["y"], ["x", "y"])


async def test_reboot_empties_the_cdi_folder_and_prepares_again_but_a_restart_does_not(node, dra_plugin):
    plugin = await dra_plugin(node)
    pod = await node.run_pod(claims=[claim_for(node)])
    await node.restart_container(pod)
    assert plugin.calls == ["prepare"]
    boot_id = node.path("/proc/sys/kernel/random/boot_id").read_text()
    await node.reboot()
    assert not node.cdi_files()
    assert node.path("/proc/sys/kernel/random/boot_id").read_text() != boot_id
    await node.until(lambda: node.watcher.plugin(DRIVER))
    await node.sync_pod(pod)
    assert pod.main.cdi_ids == ["example.com/thing=a"] * 2
