"""SR-IOV functions in the agent, on a pretend card that answers as the igb driver does."""

import asyncio
import contextlib
import copy
import errno
from dataclasses import replace
from types import SimpleNamespace

import pytest

from devlet.agent.dryrun import DryHost, dry_run
from devlet.drivers.network import functions, link_settings, netlink
from devlet.platform.root import HostRoot
from devlet.sim import PodFailure
from tests.drivers.network.pretend import NAME, chain, entry, start, wants
from tests.drivers.network.test_in_the_agent import refusal

PCI = "/sys/devices/pci0000:3a"
CARD = f"{PCI}/0000:3b:00.0"
MAC = "02:00:00:00:00:07"
DOT1Q = 0x8100
EVERYTHING = {"vlan": 100, "vlanQos": 3, "trust": True, "spoofCheck": False, "maxTxRate": 50, "mac": MAC}
ON_CARD = {"vlan": [100, 3, DOT1Q], "trust": [1], "spoofCheck": [0], "rate": [0, 50], "mac": [2, 0, 0, 0, 0, 7]}


class Card:
    """ens1f0, which can have one function. It shows the function's own MAC, and keeps it to one that it was given."""

    def __init__(self, node, kernel, monkeypatch):
        self.machine, self.kernel = node.machine, kernel
        self.writes_left, self.refused = None, set()
        node.path("/sys/bus/pci/drivers/igbvf").mkdir(parents=True)
        node.path(f"{CARD}/net/ens1f0").mkdir(parents=True)
        self.machine.write(f"{CARD}/sriov_totalvfs", "7\n")
        self.machine.write(f"{CARD}/sriov_numvfs", "0\n")
        self._add("ens1f0", CARD)
        monkeypatch.setattr(netlink, "function_settings", lambda parent, number: copy.deepcopy(self.values))
        monkeypatch.setattr(netlink, "set_function", self.set_function)
        monkeypatch.setattr(netlink, "set_value", self.set_value)
        monkeypatch.setattr(netlink, "set_up", lambda link: None)
        monkeypatch.setattr(functions, "_RESET_SECONDS", 0)

    def _add(self, name, folder, **more):
        self.machine.link(f"{folder}/subsystem", "/sys/bus/pci")
        self.machine.link(f"{folder}/driver", "/sys/bus/pci/drivers/igbvf")
        self.machine.link(f"/sys/class/net/{name}/device", folder)
        self.kernel.add(name, **more)

    def create_function(self):
        self._add("vf0", f"{PCI}/0000:3b:02.0")
        self.machine.link(f"{PCI}/0000:3b:02.0/physfn", "../0000:3b:00.0")
        self.machine.link(f"{CARD}/virtfn0", "../0000:3b:02.0")
        self.reset(1)
        return self

    def reset(self, last_octet):
        self.values = {"vlan": [0, 0, DOT1Q], "trust": [0], "spoofCheck": [1], "rate": [0, 0], "linkState": [0]}
        self.is_mac_given = False
        self.set_value(None, "address", bytes([6, 0, 0, 0, 0, last_octet]))

    def _before_write(self):
        if self.writes_left == 0:
            raise RuntimeError("the agent is about to be killed")
        self.writes_left = self.writes_left and self.writes_left - 1

    def set_function(self, parent, number, setting, value):
        assert (parent.name, number) == ("ens1f0", 0)
        self._before_write()
        if setting in self.refused:
            raise netlink.NetlinkError(f"cannot set the {setting}")
        self.values[setting] = list(value)
        self.is_mac_given = any(value) if setting == "mac" else self.is_mac_given

    def set_value(self, link, setting, value):
        self._before_write()
        if self.is_mac_given and self.values["trust"] == [0]:
            raise netlink.NetlinkError("cannot set the address")
        self.values["mac"] = list(value)
        self.kernel.on_node["vf0"] = replace(self.kernel.on_node["vf0"], mac=value.hex(":"))

    @property
    def shown(self):
        return copy.deepcopy(self.values) | {"own": self.kernel.on_node["vf0"].mac}

    @property
    def count(self):
        return int(self.machine.path(f"{CARD}/sriov_numvfs").read_text())


@pytest.fixture
def empty_card(node, kernel, monkeypatch):
    return Card(node, kernel, monkeypatch)


@pytest.fixture
def card(empty_card):
    return empty_card.create_function()


def fast(**keys):
    return entry(interfaces={"fast": {"functionsOf": ["ens1f*"], **keys}})


async def run(node, **parameters):
    return await node.run_pod(claims=[node.claim(wants("fast", **parameters))])


async def test_claim_wins_over_class_and_class_over_config_and_release_sets_all_back(node, card):
    card.values["rate"] = [0, 900]  # The node's administrator has set this.
    before = card.shown
    await start(node, fast(vlan=5, vlanQos=3, maxTxRate=80, allowedVlans=[7, "100-199"], allow=["mac", "maxTxRate"]))

    pod = await run(node, from_class={"vlan": 6, "trust": True, "spoofCheck": False}, vlan=100, maxTxRate=50, mac=MAC)
    assert card.shown == before | ON_CARD | {"own": MAC}

    await node.delete_pod(pod)
    assert card.shown == before


async def test_claim_may_set_only_what_the_config_allows(node, card, kernel, plugins):
    kernel.add("spare0")
    before = card.shown
    group = {"functionsOf": ["ens1f0"], "maxTxRate": 80, "allowedVlans": ["100-199"], "allow": ["maxTxRate"]}
    interfaces = {"fast": group, "spare": {"names": ["spare0"], "allow": ["mac"]}}
    await start(node, entry(interfaces=interfaces, networks={"lab": {"config": chain()}}))
    by_class = {"vlan": 5, "spoofCheck": True}
    cases = [("vlan", 0), ("vlan", 99), ("vlan", 200), ("maxTxRate", 0), ("maxTxRate", 81), ("minTxRate", 1)]
    cases += [("trust", True), ("spoofCheck", False), ("vlanQos", 7), ("mac", MAC), ("profile", "a")]
    cases += [("vlanProtocol", "802.1ad"), ("linkState", "enable")]
    cases += [(key, None) for key in ("vlan", "maxTxRate", "spoofCheck", "mac")]  # A null would undo the class.

    for key, value in cases:
        assert f"{key}: " in await refusal(node, wants("fast", from_class=by_class, **{key: value}))
    assert "vlanQos: " in await refusal(node, wants("fast", from_class={"vlanQos": 1}, maxTxRate=80))
    assert "minTxRate: " in await refusal(node, wants("fast", from_class={"minTxRate": 9}, maxTxRate=8))
    assert "mac: spare0 is not" in await refusal(node, wants("spare", mac=MAC))
    assert "vlan: lab is not" in await refusal(node, wants("lab", vlan=100))
    assert (plugins.take(), card.shown) == ([], before)


async def test_profile_gives_its_settings_and_addresses(node, card, plugins):
    profiles = {"blue": {"vlan": 10, "ipam": {"type": "leases"}}, "red": {"vlan": 20}}
    await start(node, fast(profiles=profiles, profile="red", allow=["profile"]))
    assert "blue, red" in await refusal(node, wants("fast", profile="green"))
    pod = await run(node)
    assert card.values["vlan"][0] == 20
    await node.delete_pod(pod)
    plugins.take()

    await run(node, profile="blue")

    [call] = plugins.calls
    assert (card.values["vlan"][0], call.config["ipam"]) == (10, {"type": "leases"})
    assert call.config["name"] == f"{NAME}_fast_blue"


async def test_mac_that_a_pod_chose_is_set_back_although_the_claim_set_nothing(node, card):
    before = card.shown
    await start(node, fast())
    pod = await run(node)
    card.set_value(None, "address", bytes([2, 0, 0, 0, 0, 9]))
    await node.delete_pod(pod)
    assert (card.shown, card.is_mac_given) == (before, False)


@pytest.mark.parametrize("writes", range(6))
async def test_crash_at_any_step_of_the_attach_leaves_nothing_after_the_release(node, card, writes):
    before, card.writes_left = card.shown, writes
    await start(node, fast())
    pod = node.create_pod(claims=[node.claim(wants("fast", from_class=EVERYTHING))])
    starting = asyncio.create_task(node.sync_pod(pod))
    await node.until(lambda: card.writes_left == 0 and starting.done())
    with pytest.raises(PodFailure):
        await starting
    await node.kill_agent()
    card.writes_left = None
    await start(node, fast())

    await node.delete_pod(pod)
    await node.until(lambda: card.shown == before)


@pytest.mark.parametrize("writes", range(1, 5))
async def test_crash_at_any_step_of_the_release_is_made_good(node, card, writes):
    before = card.shown
    await start(node, fast())
    pod = await run(node, from_class=EVERYTHING)
    card.writes_left = writes
    deleting = asyncio.create_task(node.delete_pod(pod))
    await node.until(lambda: card.writes_left == 0)
    await node.kill_agent()
    assert card.shown != before
    card.writes_left = None
    await start(node, fast())

    await node.until(lambda: card.shown == before)
    deleting.cancel()
    with contextlib.suppress(asyncio.CancelledError, PodFailure):
        await deleting


async def test_function_is_configured_again_after_a_reboot_and_gets_that_boots_settings_back(node, card, monkeypatch):
    await start(node, fast())
    pod = await run(node, from_class=EVERYTHING)
    await node.reboot()
    for module in (functions, link_settings):
        monkeypatch.setattr(module, "boot_id", lambda: "next")
    card.reset(2)
    after_boot = card.shown
    await start(node, fast())

    await node.sync_pod(pod)
    assert card.shown == after_boot | ON_CARD | {"own": MAC}
    await node.delete_pod(pod)
    assert card.shown == after_boot


async def test_function_keeps_its_vlan_until_it_has_left_the_pod(node, card, kernel, caplog):
    await start(node, fast(vlan=100))
    pod = await run(node)
    link = kernel.on_node.pop("vf0")
    with caplog.at_level("INFO"):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(node.delete_pod(pod))
            await node.until(lambda: "is not back from its pod" in caplog.text)
            assert card.values["vlan"][0] == 100
            kernel.on_node["vf0"] = link
    assert card.values["vlan"][0] == 0


async def test_function_that_stays_trusted_is_quarantined(node, card):
    await start(node, fast(trust=True, vlan=100))
    pod = await run(node)
    card.refused = {"trust"}
    await node.delete_pod(pod)
    await node.until(lambda: not node.published(NAME))
    assert card.values["vlan"][0] == 0


async def test_pod_does_not_start_without_a_setting_that_the_card_refuses(node, card, plugins):
    before, card.refused = card.shown, {"vlan"}
    await start(node, fast(trust=True, vlan=100))
    pod = node.create_pod(claims=[node.claim(wants("fast"))])
    with pytest.raises(PodFailure, match="cannot set the vlan"):
        await node.sync_pod(pod)
    await node.delete_pod(pod)
    assert (plugins.take(), card.shown) == ([], before)


async def test_card_that_resets_the_function_after_each_change_takes_and_loses_all_settings(node, card, monkeypatch):
    def set_function(*arguments):
        if is_resetting:  # The reset is over once the driver has waited.
            with netlink.explaining("set it"):
                raise OSError(errno.EAGAIN, "try again")
        card.set_function(*arguments)
        is_resetting.append(True)

    before, is_resetting = card.shown, []
    monkeypatch.setattr(netlink, "set_function", set_function)
    monkeypatch.setattr(functions, "time", SimpleNamespace(sleep=lambda seconds: is_resetting.clear()))
    await start(node, fast())
    pod = await run(node, from_class=EVERYTHING)
    assert card.shown == before | ON_CARD | {"own": MAC}
    await node.delete_pod(pod)
    assert card.shown == before


async def test_function_that_the_card_does_not_list_during_a_reset_still_loses_its_vlan(node, card, monkeypatch):
    await start(node, fast(vlan=100))
    pod = await run(node)
    hidden = [{}]
    monkeypatch.setattr(netlink, "function_settings", lambda *_: hidden.pop() if hidden else copy.deepcopy(card.values))
    await node.delete_pod(pod)
    assert card.values["vlan"][0] == 0


async def test_infiniband_interface_that_returns_with_another_queue_pair_is_not_quarantined(node, card, kernel):
    def make_anew(queue_pair):
        address = bytes([0, 0, 0, queue_pair, *range(16)])
        kernel.on_node["vf0"] = replace(kernel.on_node["vf0"], mac=address.hex(":"), settings=(("address", address),))

    make_anew(1)
    card.is_mac_given, card.refused = True, {"mac"}
    await start(node, fast())
    pod = await run(node)
    make_anew(2)
    await node.delete_pod(pod)
    await run(node)


async def skipped(node, config):
    report = await dry_run(config, DryHost("node-1", HostRoot(node.path("/")), "/"))
    return {each["name"]: each["reason"] for each in report["skipped"]}


async def test_count_is_created_by_the_agent_and_not_by_a_dry_run(node, empty_card):
    assert "creates 4" in (await skipped(node, fast(functionCount=4)))["the functions of ens1f0"]
    assert "only 7" in (await skipped(node, fast(functionCount=8)))["the functions of ens1f0"]
    assert empty_card.count == 0

    await start(node, fast(functionCount=4))
    await node.until(lambda: empty_card.machine.path(f"{CARD}/sriov_numvfs").read_text() == "4")


async def test_count_of_a_card_that_has_functions_is_reported_and_not_changed(node, card):
    card.machine.write(f"{CARD}/sriov_numvfs", "1\n")
    await start(node, fast(functionCount=4))
    await node.delete_pod(await run(node))
    assert "has 1 and not 4" in (await skipped(node, fast(functionCount=4)))["the functions of ens1f0"]
    assert card.count == 1


@pytest.mark.parametrize("driver", ["vfio-pci", "mlx5_vfio_pci"])
async def test_function_that_goes_to_vfio_is_withdrawn_and_comes_back_with_its_id(node, card, kernel, driver):
    function = f"{PCI}/0000:3b:02.0"
    await start(node, fast(vlan=100))
    before = sorted(node.published(NAME))
    pod = await run(node)
    # Its driver is changed behind devlet's back, so its interface never returns. The card still has the pod's VLAN.
    link = kernel.on_node.pop("vf0")
    node.path(f"/sys/bus/pci/drivers/{driver}").mkdir()
    card.machine.link(f"{function}/driver", f"/sys/bus/pci/drivers/{driver}")

    await node.delete_pod(pod)
    await node.until(lambda: not node.published(NAME))
    assert card.values["vlan"][0] == 0

    await node.stop_agent()
    card.machine.link(f"{function}/driver", "/sys/bus/pci/drivers/igbvf")
    kernel.on_node["vf0"] = link
    await start(node, fast(vlan=100))
    assert sorted(node.published(NAME)) == before
