"""The driver in the agent, on a simulated node."""

import asyncio
import logging
import os
import re
from pathlib import Path

import pytest

from devlet.sim import PodFailure
from tests.boards import Boards
from tests.drivers.network.pretend import NAME, chain, entry, start, wants

LAB = {"lab": {"config": chain(), "allow": ["address", "mac"]}}
SPARE = {"spare": {"names": ["spare*"]}}
# A multiple of 500.
SUBPROCESSES = int(os.environ.get("PLUGIN_CALLS", "1000"))


def shown(node, claim):
    devices = node.api.claims[claim.namespace, claim.name]["status"].get("devices", [])
    return [each["networkData"] | {"by": each["data"]["by"]} for each in devices if "networkData" in each]


async def refusal(node, *requests):
    pod = node.create_pod(claims=[node.claim(*requests)])
    with pytest.raises(PodFailure, match="FailedPrepareDynamicResources") as failure:
        await node.sync_pod(pod)
    await node.delete_pod(pod)
    return str(failure.value)


async def test_bad_input_is_refused_at_prepare_and_runs_nothing(node, plugins, kernel):
    kernel.add("spare0")
    kernel.add("spare1")
    networks = {
        **LAB,
        "strict": {"config": chain()},
        "lacking": {"config": chain({"type": "main", "ipam": {"type": "dhcp"}})},
    }
    await start(node, entry(networks=networks, interfaces=SPARE, inline={}))
    cases = [
        (wants("lacking"), "no program dhcp in /opt/cni/bin; install it"),
        *((wants(interface=name), f"interface: {name!r}") for name in ("", "../x", "a;B=1", "n%d", "x" * 16)),
        *((wants(interface=name), f"name {name} ") for name in ("eth0", "lo")),
        (wants("spare", interface="data", count=2), "interface: one value"),
        (wants("spare", address="192.0.2.7", count=2), "address: one value"),
        (wants(count=2), "count: "),
        (wants("strict", address="192.0.2.7"), "address: strict"),
        (wants("strict", mac="02:00:00:00:00:07"), "mac: strict"),
        *((wants(address=text), f"address: {text!r}") for text in ("192.0.2.7;K=V", "fe80::1%eth0", "192.0.2.7/33")),
        (wants(address="224.0.0.1"), "have 224.0.0.1"),
        (wants(mac="02:00:00:00:00:07\n"), r"mac: '02:00:00:00:00:07\n'"),
        (wants(mac="01:00:5e:00:00:01"), "have 01:00:5e:00:00:01"),
        (wants(config=chain()), "config: lab"),
        (wants("inline"), "needs a CNI config"),
        (wants("inline", config=chain()), "only a DeviceClass may give a CNI config"),
        (wants("inline", from_class={"config": chain()}, config={"name": "x"}), "only a DeviceClass may give"),
        (wants("inline", from_class={"config": chain({"type": "../bin/main"})}), "config.plugins[0].type"),
        (wants("inline", from_class={"config": chain(name="../x")}), "config.name"),
    ]

    for request, text in cases:
        assert text in await refusal(node, request)
    twice = await refusal(node, wants(name="a", interface="data"), wants("strict", "b", interface="data"))

    assert "two requests ask for data" in twice
    assert plugins.take() == []


async def test_inline_config_comes_from_a_class_or_if_allowed_from_a_claim(node, plugins, caplog):
    await start(node, entry(inline={}))
    await node.run_pod(claims=[node.claim(wants("inline", from_class={"config": chain()}, interface="data"))])
    assert "fromClaims" not in caplog.text

    await node.stop_agent()
    await start(node, entry(inline={"fromClaims": True}))
    await node.run_pod(claims=[node.claim(wants("inline", config=chain({"type": "tuner"})))])

    assert plugins.take() == ["ADD main data", "ADD tuner net1"]
    assert "inline.fromClaims" in caplog.text


async def test_default_names_avoid_those_that_are_there_or_asked_for(node, plugins, kernel):
    kernel.in_pods.add("net2")
    other = "other.example.com"
    await start(node, entry(networks=LAB), entry(other, networks={"lab": {"config": chain({"type": "tuner"})}}))

    await node.run_pod(
        claims=[node.claim(wants(), wants(name="more"), name="a"), node.claim(wants(interface="net1"), name="b")]
    )
    assert plugins.take() == ["ADD main net3", "ADD main net4", "ADD main net1"]

    await node.run_pod(claims=[node.claim(wants()), node.claim(wants(driver=other))])
    assert sorted(call.name for call in plugins.calls) == ["net1", "net3"]


async def test_status_shows_the_longest_attached_pod_and_config_edits_leave_the_claim_alone(node, plugins):
    def status(last):
        network = {"interfaceName": "net1", "ips": [f"192.0.2.{last}/24"], "hardwareAddress": "02:00:00:00:00:07"}
        return [{**network, "by": "main"}]

    await start(node, entry(networks=LAB))
    claim = node.claim(wants())
    first = await node.run_pod(claims=[claim])
    await node.stop_agent()
    await start(node, entry(networks={"lab": {"config": chain({"type": "tuner"})}}))
    plugins.on("main", "ADD", "last=8")
    second = await node.run_pod(claims=[claim])
    await node.until(lambda: shown(node, claim) == status(7))

    await node.delete_pod(first)
    await node.until(lambda: shown(node, claim) == status(8))
    node.create_pod(claims=[claim])  # it keeps the claim allocated
    await node.kubelet.sandboxes.stop(second)
    await node.until(lambda: shown(node, claim) == [])
    assert plugins.take() == ["ADD main net1"] * 2 + ["DEL main net1"] * 2


async def test_fixed_address_serves_one_pod_at_a_time(node, plugins):
    await start(node, entry(networks=LAB))
    claim = node.claim(wants(address="192.0.2.7"))
    first, second = await node.run_pod("first", claims=[claim]), node.create_pod(claims=[claim])

    with pytest.raises(PodFailure, match="pod first "):
        await node.sync_pod(second)
    await node.delete_pod(first)

    await node.until(lambda: shown(node, claim) and len(plugins.calls) == 3)
    assert plugins.take() == ["ADD main net1", "DEL main net1", "ADD main net1"]


def zombies():
    children = (pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split())
    return [pid for pid in children if "Z (zombie)" in Path(f"/proc/{pid}/status").read_text()]


async def test_many_plugin_calls_leave_the_streams_open_and_nothing_behind(node, plugins, capfd, caplog):
    boards, length, at_once = Boards(), 50, 5
    await node.start_agent(boards.entry())
    await node.start_agent(entry(networks={"lab": {"config": chain(*[{"type": "main"}] * length)}}))
    await node.until(lambda: node.nri.plugins)
    [resource] = node.device_plugins.devices
    caplog.clear()

    async def lives():
        for _ in range(SUBPROCESSES // (2 * length * at_once)):
            pod = node.create_pod(claims=[node.claim(wants())])
            while not pod.given:
                try:
                    await node.sync_pod(pod)
                except PodFailure as failure:  # a container does not wait for long, and the kubelet tries again
                    assert "the driver is still at work" in str(failure)
                    await asyncio.sleep(0.2)
            await node.delete_pod(pod)

    await asyncio.gather(*(lives() for _ in range(at_once)))

    assert len(re.findall(r"\t(ADD|DEL)\t", (plugins.folder / "calls").read_text())) == SUBPROCESSES
    assert node.healthy(resource)
    await node.run_pod(limits={resource: 1})
    assert zombies() == []
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert capfd.readouterr().err == ""
    assert node.nri.plugins == [f"devlet-{NAME}"]
