"""An interface comes back from a pod with the settings that it had on the node."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from devlet.drivers.network import link_settings, netlink
from tests.drivers.network.pretend import NAME, entry, start, wants

LINK = "ip link add spare type veth peer name xspare; ip link property add dev spare altname ens9"


@pytest.fixture
def lend(tmp_path):
    def run(pod, before="true", apart=("unshare", "--map-root-user", "--net")):
        if subprocess.run([*apart, "true"], capture_output=True).returncode:
            pytest.skip("it needs a network namespace of its own")
        program = [sys.executable, Path(__file__).with_name("changing.py"), tmp_path, pod]
        command = [*apart, "sh", "-ec", f'{LINK}; {before}; exec "$@"', "sh", *program]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.stderr == "no BPF\n":
            pytest.skip("it needs to load a BPF program")
        assert done.returncode == 0, done.stderr
        return SimpleNamespace(**json.loads(done.stdout))

    return run


@pytest.mark.parametrize(
    ("before", "pod"),
    [
        ("true", "address 02:00:00:00:00:99 broadcast 02:00:00:00:00:98 mtu 9000 txqueuelen 7 alias theirs group 5"),
        ("true", "promisc on allmulticast on multicast off arp off dynamic on"),
        ("true", "gso_max_size 4000 gso_max_segs 9 mode dormant; ip link property add dev spare altname theirs"),
        ("ip link set spare mtu 9000 promisc on alias 'to the lab'", "mtu 1400 promisc off alias ''"),
    ],
)
def test_settings_that_the_pod_changed_are_set_back(lend, before, pod):
    spare = lend(f"ip link set spare {pod}", before)
    assert spare.changed != spare.before
    assert (spare.after, spare.problems) == (spare.before, [])


def test_xdp_program_that_the_pod_left_is_removed(lend):
    spare = lend("xdp", apart=("unshare", "--net"))
    assert "xdp" in spare.changed
    assert (spare.after, spare.problems) == (spare.before, [])


def test_interface_that_the_node_has_put_to_use_is_left_as_it_is(lend):
    spare = lend("ip link set spare mtu 9000; ip address add 192.0.2.1/24 dev spare")
    assert (spare.after, spare.problems) == (spare.changed, [])


def test_other_interface_that_has_taken_the_name_is_left_as_it_is(lend):
    spare = lend("ip link delete spare; ip link add spare type bridge")
    assert (spare.after, spare.problems) == (spare.changed, [])


@pytest.fixture
async def changed_pod(node, kernel, monkeypatch, tmp_path):
    """A pod that has changed its interface's MAC, on a kernel that will not set it back."""

    def refuse(link, setting, value):
        raise netlink.NetlinkError(f"cannot set the {setting}")

    monkeypatch.setattr(netlink, "set_value", refuse)
    monkeypatch.setattr(link_settings, "_BOOT_ID", tmp_path / "boot_id")
    (tmp_path / "boot_id").write_text("first")
    kernel.add("spare", settings=(("address", b"\2ours!"),))
    await start(node, entry(interfaces={"fast": {"names": ["spare"]}}))
    pod = await node.run_pod(claims=[node.claim(wants("fast"))])
    kernel.on_node["spare"] = replace(kernel.on_node["spare"], settings=(("address", b"\2other"),))
    return pod


async def test_pod_ends_and_its_interface_is_quarantined_if_a_setting_cannot_be_set_back(node, changed_pod, caplog):
    await node.delete_pod(changed_pod)
    assert "device link-spare is quarantined" in caplog.text
    await node.until(lambda: not node.published(NAME))


async def test_settings_from_before_a_reboot_are_not_set_back(node, changed_pod, tmp_path):
    (tmp_path / "boot_id").write_text("second")
    await node.delete_pod(changed_pod)
    assert (await node.run_pod(claims=[node.claim(wants("fast"))])).phase == "Running"
