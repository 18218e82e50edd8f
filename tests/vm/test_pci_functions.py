"""The virtual functions of an emulated SR-IOV card, as network interfaces and through VFIO."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.soak.network.rig import cni_path
from tests.vm.installed import APIS, HOST, output_of, pod_with

NETWORK = "net.example.com"
COUNT = "/sys/class/net/enp1s0/device/sriov_numvfs"
EVERYTHING = {
    "vlan": 100,
    "vlanQos": 3,
    "trust": True,
    "spoofCheck": False,
    "maxTxRate": 50,
    "mac": "02:00:00:00:00:07",
}
GROUP_STATUS = """
import fcntl, os, struct
[group] = set(os.listdir("/dev/vfio")) - {"vfio"}
os.open("/dev/vfio/vfio", os.O_RDWR)
status = fcntl.ioctl(os.open(f"/dev/vfio/{group}", os.O_RDWR), 0x3B67, struct.pack("II", 8, 0))  # GROUP_GET_STATUS
print(group, "viable" if struct.unpack("II", status)[1] & 1 else "not viable")
"""


def test_pod_opens_the_group_of_a_function_on_vfio_pci_and_it_is_viable(cluster, guest, namespace, virtual_functions):
    address = min(virtual_functions)
    group = guest.shell(f"""
        cd /sys/bus/pci/devices/{address}
        echo vfio-pci >driver_override; echo {address} >driver/unbind; echo {address} >/sys/bus/pci/drivers_probe
        basename $(readlink iommu_group)""")

    for api in APIS:
        cluster.wait_allocatable(f"{HOST}/vfio", 1)
        assert output_of(namespace, pod_with(namespace, api, HOST, "vfio", python=GROUP_STATUS)) == [f"{group} viable"]


@pytest.fixture
def card(guest):
    """The card has no functions, and loses those that the test has had created."""
    guest.shell(f"echo 0 >{COUNT}")
    yield
    guest.shell(f"echo 0 >{COUNT}; ip address flush enp1s0")


def settings_of(function):
    """One item of what `ip -json link` shows for a card, with the keys of the config."""
    [vlan] = function["vlan_list"]
    shown = {"vlan": vlan.get("vlan", 0), "vlanQos": vlan.get("qos", 0), "maxTxRate": function["rate"]["max_tx"]}
    return shown | {"trust": function["trust"], "spoofCheck": function["spoofchk"], "mac": function["address"]}


@pytest.mark.slow
def test_functions_are_created_configured_and_set_back(guest, card):
    seen = json.loads(guest.run(sys.executable, Path(__file__).with_name("lending.py"), timeout=300))
    print(json.dumps(seen))  # shown if the test failed

    assert len(seen["before"]["card"]) == 2
    assert "has 2 and not 3" in seen["otherCount"][0]
    assert settings_of(seen["configured"]["held"][0]) == EVERYTHING
    assert seen["changedByPod"]["held"][0]["address"] == "02:00:00:00:00:99"
    # The pod could not change a MAC that it was given.
    assert seen["again"]["held"][0]["address"] == "02:00:00:00:00:08"
    for case in ("changedByPod", "configured", "again", "plain"):
        assert (case, seen[case]["errors"], seen[case]["answered"]) == (case, [], True)
        assert seen[case]["after"] == seen["before"]
    for setting, refusal in zip(("rate", "linkState", "vlan"), seen["refusals"], strict=True):
        assert f"cannot set the {setting} of function 0" in refusal["error"]
        assert (refusal["left"], refusal["after"]) == ([], seen["before"])


@pytest.fixture
def network_agent(cluster, card, namespace, tmp_path):
    """An installation of its own, as the manual advises for this privileged driver. It creates two functions."""
    functions = {"functionsOf": ["enp1s0"], "ipam": {"type": "host-local", "subnet": "192.0.2.0/24"}}
    functions |= {"functionCount": 2, "allow": ["mac", "maxTxRate"], "allowedVlans": ["100-199"]}
    entry = {"type": "network", "name": NETWORK, "cniPath": [cni_path(cluster.node)], "interfaces": {"vf": functions}}
    (tmp_path / "devlet.yaml").write_text(yaml.safe_dump({"drivers": [entry]}))
    install = harness.Install(cluster, "network")
    install.apply_manifests("--config", tmp_path / "devlet.yaml")
    try:
        install.wait_ready()
        yield install
        namespace.delete(*namespace.pods())
    finally:
        print(install.describe())  # shown if the test failed
    cluster.api.delete("DaemonSet", install.name, install.name)
    namespace.wait_for("the network agent to end", lambda: not install.pods())


def wait_for_functions(cluster, namespace):
    """Wait until the agent has created both, and offers them under udev's names."""

    def names():
        return sorted(device["attributes"]["name"]["string"] for device in cluster.devices(NETWORK).values())

    namespace.wait_for("the functions", lambda: names() == ["enp1s0v0", "enp1s0v1"])


def test_two_pods_exchange_packets_over_configured_functions_which_are_then_set_back(
    cluster, guest, namespace, network_agent
):
    def on_card():
        return [settings_of(each) for each in json.loads(guest.shell("ip -json link show enp1s0"))[0]["vfinfo_list"]]

    def claim(number, device_class, **parameters):
        cel = f"device.attributes['{NETWORK}'].functionIndex == {number}"
        requests = [harness.request("device", device_class, cel=cel)]
        return harness.claim(f"vf{number}", NETWORK, requests=requests, parameters=parameters)

    wait_for_functions(cluster, namespace)
    before = on_card()
    by_class = {key: EVERYTHING[key] for key in ("vlanQos", "trust", "spoofCheck")}
    by_claim = {key: value for key, value in EVERYTHING.items() if key not in by_class}
    namespace.apply(
        harness.device_class(NETWORK, by_class) | {"metadata": {"name": "trusted"}},
        claim(0, "trusted", **by_claim),
        claim(1, f"vf.{NETWORK}", vlan=100),
    )
    namespace.run(harness.pod("first", claims=["vf0"]), harness.pod("second", claims=["vf1"]))

    assert on_card() == [EVERYTHING, before[1] | {"vlan": 100}]
    assert namespace.exec("first", "cat /sys/class/net/net1/address").strip() == EVERYTHING["mac"]
    second = re.search(r"inet ([0-9.]+)", namespace.exec("second", "ip address show net1"))[1]
    assert " 1 packets received" in namespace.exec("first", f"ping -c 1 -w 30 -I net1 {second}")

    # The agent that releases them is not the one that configured them.
    [old] = network_agent.pods()
    cluster.api.delete("Pod", old["metadata"]["name"], network_agent.name)
    namespace.delete("first", "second")
    namespace.wait_for("the settings from before", lambda: on_card() == before)


def test_function_moves_into_a_pod_passes_a_packet_and_comes_back_under_its_old_name(
    cluster, guest, namespace, network_agent
):
    wait_for_functions(cluster, namespace)
    address, name = guest.shell("basename $(readlink /sys/class/net/enp1s0v0/device)"), "enp1s0v0"
    guest.run("ip", "address", "add", "192.0.2.254/24", "dev", "enp1s0")
    namespace.apply(harness.claim("vf", f"vf.{NETWORK}", cel=f"device.attributes['{NETWORK}'].name == '{name}'"))
    script = f"""
        basename $(readlink /sys/class/net/net1/device)
        until ping -c 1 -W 1 -I net1 192.0.2.254 >/dev/null; do :; done; echo answered
        {harness.objects.IDLE}"""

    def interfaces_on_node():
        return guest.shell(f"ls /sys/bus/pci/devices/{address}/net").split()

    def use(pod):
        namespace.run(harness.pod(pod, claims=["vf"], script=script))
        namespace.wait_for("an answer from the card", lambda: "answered" in namespace.logs(pod))
        assert (namespace.logs(pod).split(), interfaces_on_node()) == ([address, "answered"], [])

    def settings():
        return guest.shell(f"cd /sys/class/net/{name}; cat address mtu; echo promisc $(($(cat flags) & 256))")

    before = settings()
    use("ends-in-order")
    namespace.delete("ends-in-order")
    assert interfaces_on_node() == [name]

    # When the namespace ends first, the kernel returns the function as net1, and udev gives it its old name as an
    # alternative name. The kernel refuses a rename to such a name.
    use("loses-its-namespace")
    guest.shell("""
        pod=$(ip -o netns | cut -d' ' -f1 | while read -r ns; do
            if ip -n $ns link show net1 >/dev/null 2>&1; then echo $ns; fi; done)
        ip -n $pod link set net1 address 02:00:00:00:00:99 mtu 1280 promisc on
        ip netns exec $pod ip link set net1 netns 1
        udevadm settle""")
    namespace.delete("loses-its-namespace")
    assert interfaces_on_node() == [name]
    assert settings() == before
