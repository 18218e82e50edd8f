import asyncio
import json
import subprocess
import sys

import pytest

from tests.drivers.network.pretend import NAME, entry, start, wants

PCI = "/sys/devices/pci0000:3a"
FAST = {"fast": {"functionsOf": ["ens1f0"], "names": ["ens1f0"], "ipam": {"type": "leases"}}}


class Card:
    """ens1f0 with eight virtual functions, in a pretend sysfs."""

    def __init__(self, node, kernel):
        self._machine, self._kernel = node.machine, kernel
        for folder in ("/sys/bus/pci/drivers/iavf", f"{PCI}/0000:3b:00.0/net/ens1f0"):
            node.path(folder).mkdir(parents=True)
        self._device("ens1f0", "0000:3b:00.0")
        for number in range(8):
            self._device(f"vf{number}", address := f"0000:3b:02.{number}")
            self._machine.link(f"{PCI}/{address}/physfn", "../0000:3b:00.0")
            self._machine.link(f"{PCI}/0000:3b:00.0/virtfn{number}", f"../{address}")

    def _device(self, name, address):
        for file, text in {"vendor": "0x8086", "device": "0x154c", "numa_node": "1"}.items():
            self._machine.write(f"{PCI}/{address}/{file}", f"{text}\n")
        self._machine.link(f"{PCI}/{address}/subsystem", "/sys/bus/pci")
        self._machine.link(f"{PCI}/{address}/driver", "/sys/bus/pci/drivers/iavf")
        self.show(name, address)

    def show(self, name, address):
        self._machine.link(f"/sys/class/net/{name}/device", f"{PCI}/{address}")
        self._kernel.add(name)

    def hide(self, name):
        (self._machine.path(f"/sys/class/net/{name}") / "device").unlink()
        del self._kernel.on_node[name]


async def test_functions_in_pods_stay_in_the_inventory_and_come_back_under_their_names(node, kernel, plugins, caplog):
    card = Card(node, kernel)
    await start(node, entry(interfaces=FAST))
    before = node.published(NAME)
    assert sorted(before) == [f"pci-0000-3b-02-{number}" for number in range(8)]
    assert {name: next(iter(value.values())) for name, value in before["pci-0000-3b-02-3"]["attributes"].items()} == {
        "id": "pci-0000-3b-02-3",
        "resource": "fast",
        "name": "vf3",
        "kind": "hardware",
        "mtu": 1500,
        "driver": "iavf",
        "pciAddress": "0000:3b:02.3",
        "vendor": "8086",
        "product": "154c",
        "physicalFunction": "ens1f0",
        "functionIndex": 3,
        "resource.kubernetes.io/numaNode": 1,
        "resource.kubernetes.io/pciBusID": "0000:3b:02.3",
        "resource.kubernetes.io/pcieRoot": "pci0000:3a",
    }

    pods = [await node.run_pod(claims=[node.claim(wants("fast"))]) for _ in range(6)]
    moved = [call.config["device"] for call in plugins.calls]
    for name in moved:
        card.hide(name)
    await node.stop_agent()
    node.wipe_slices()
    caplog.clear()
    await start(node, entry(interfaces=FAST))
    assert node.published(NAME) == before
    # On a slow machine the registrar warns that the kubelet is late.
    assert [
        r.message for r in caplog.records if r.levelname != "INFO" and r.name != "devlet.plugins.dra.registration"
    ] == []

    # The namespace ends first, and the kernel takes a while to return the function.
    plugins.take()
    with caplog.at_level("INFO"):
        await node.stop_agent()
        await node.kubelet.sandboxes.stop(pods[0])
        await start(node, entry(interfaces=FAST))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(node.delete_pod(pods[0]))
            await node.until(lambda: f"{moved[0]} is not back from its pod" in caplog.text)
            card.show("net1", f"0000:3b:02.{moved[0][-1]}")
    assert plugins.take() == ["DEL leases net1"]
    assert moved[0] in kernel.on_node
    assert "net1" not in kernel.on_node


LINKS = """
mount -t sysfs sysfs /sys
for name in net1 addressed six routed hop port under tunnelled parent unlisted; do
  ip link add $name up type veth peer name x$name; ip link set x$name up
done
ip address add 169.254.1.1/16 dev net1
ip address add 192.0.2.1/24 dev addressed
ip address add 2001:db8::1/64 dev six
ip route add default dev routed table 7
ip route add default nexthop dev hop nexthop dev xhop
ip link add bridge0 type bridge; ip link set port master bridge0
ip link add link under name over type macvlan
ip link add tunnel type vxlan id 7 dev tunnelled dstport 4789
"$0" -c 'from devlet.drivers.network.netlink import *; rename(next(x for x in links() if x.name == "net1"), "free")'
"$0" -m devlet devices --config "$1" --output json
"""


def test_interfaces_that_the_node_uses_are_not_offered(tmp_path):
    apart = ["unshare", "--map-root-user", "--net", "--mount"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace of its own")
    reasons = {
        "lo": "it is the node's loopback",
        "addressed": "it has the node's address 192.0.2.1",
        "six": "it has the node's address 2001:db8::1",
        "routed": "it has a default route of the node",
        "hop": "it has a default route of the node",
        "port": "it is a port of bridge0",
        "bridge0": "port depends on it",
        "under": "over depends on it",
        "tunnelled": "tunnel depends on it",
        "parent": "it is the parent of the network up",
    }
    networks = {
        name: {"config": {"cniVersion": "1.0.0", "name": name, "type": "macvlan", "master": master}}
        for name, master in {"up": "parent", "down": "over", "missing": "eth9"}.items()
    }
    driver = {"type": "network", "name": NAME, "networks": networks, "interfaces": {"a": {"names": ["fre*", *reasons]}}}
    (tmp_path / "net.json").write_text(json.dumps({"drivers": [driver]}))

    output = subprocess.check_output([*apart, "sh", "-ec", LINKS, sys.executable, tmp_path / "net.json"], text=True)

    [found] = json.loads(output)["drivers"]
    assert {each["name"]: each["reason"] for each in found["skipped"]} == reasons
    assert {each["id"]: each["fault"] for each in found["devices"]} == {
        "link-free": None,
        "up": None,
        "down": "its parent interface over is down",
        "missing": "its parent interface eth9 is missing",
    }
