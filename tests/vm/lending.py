"""Runs in the guest. It creates two functions of enp1s0, and lends them to network namespaces as if to pods.

It prints what it saw as JSON. `ip` does the moving, since a guest without a kubelet has no CNI plugins.
"""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import devlet
from devlet.agent.host import NodeHost
from devlet.drivers.network import functions, link_settings, moving
from devlet.drivers.network.function_counts import FunctionCounts
from devlet.drivers.network.interfaces import MOVED, HostInterfaces
from devlet.drivers.network.settings import Interfaces, NetworkSettings
from devlet.platform.root import HostRoot

HOST = NodeHost("lab", HostRoot(Path("/")), "")
SETTINGS = NetworkSettings(interfaces={"vf": Interfaces(functions_of=["enp1s0"], function_count=2)})
# The guest has no ping. This sends an ICMP echo request until one is answered, as a link takes a moment to come up.
PING = """
import select, socket, sys
channel = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
channel.connect(("192.0.2.2", 0))
def is_answered():
    try:
        channel.send(bytes.fromhex("0800f7ff00000000"))
        return select.select([channel], [], [], 0.5)[0] and channel.recv(99)[20] == 0
    except OSError:
        return False
sys.exit(not any(is_answered() for _ in range(20)))
"""


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def shown():
    links = json.loads(shell("ip -json link"))
    macs = {link["ifname"]: link["address"] for link in links if link["ifname"].startswith("enp1s0v")}
    return {"own": macs, "card": next(link["vfinfo_list"] for link in links if link["ifname"] == "enp1s0")}


def configure(device, wanted):
    allocation, link = SimpleNamespace(state={MOVED: {device.id: "net1"}}), HostInterfaces(HOST, SETTINGS).find(device)
    link_settings.record(allocation, device, link)
    try:
        functions.configure(HOST, allocation, device, link, wanted)
    except (devlet.NotYet, devlet.Rejected) as error:
        return allocation, str(error)
    return allocation, None


def lend(devices, wanted, pod="true"):
    """`pod` runs in the first namespace, which then sends a packet to the second."""
    allocations, errors = zip(*map(configure, devices, wanted), strict=True)
    for number, device in enumerate(devices):
        name = device.data["name"]
        shell(f"""ip netns add pod{number}; ip link set {name} netns pod{number}
            ip -n pod{number} link set {name} name net1 up
            ip -n pod{number} address add 192.0.2.{number + 1}/24 dev net1""")
    shell(f"ip netns exec pod0 {pod} || true")
    answered = subprocess.run(["ip", "netns", "exec", "pod0", sys.executable, "-Sc", PING]).returncode == 0
    held = shown()["card"]
    for number in range(len(devices)):
        shell(f"ip -n pod{number} link set net1 netns 1; ip netns delete pod{number}; udevadm settle")
        errors += tuple(moving.take_back(HOST, SETTINGS, allocations[number], devices[number]))
    return {"errors": list(filter(None, errors)), "answered": answered, "held": held, "after": shown()}


def refusal(device, wanted):
    allocation, error = configure(device, wanted)
    return {"error": error, "left": moving.take_back(HOST, SETTINGS, allocation, device), "after": shown()}


def main():
    FunctionCounts(HOST, SETTINGS).create(set())
    shell("udevadm settle; until grep -q up /sys/class/net/enp1s0/operstate; do sleep 0.1; done")
    other = FunctionCounts(
        HOST, NetworkSettings(interfaces={"vf": Interfaces(functions_of=["enp1s0"], function_count=3)})
    )
    other.create(set())
    devices = list(HostInterfaces(HOST, SETTINGS).offers([]))
    first = {"vlan": 100, "vlanQos": 3, "trust": True, "spoofCheck": False, "maxTxRate": 50, "mac": "02:00:00:00:00:07"}
    unsupported = ({"minTxRate": 10}, {"linkState": "disable"}, {"vlan": 7, "vlanProtocol": "802.1ad"})
    seen = {
        "otherCount": [each.reason for each in other.problems()],
        "before": shown(),
        "changedByPod": lend(devices, [{}, {}], "ip link set net1 address 02:00:00:00:00:99"),
        "configured": lend(devices, [first, {"vlan": 100}]),
        "again": lend(devices, [{"mac": "02:00:00:00:00:08"}, {}], "ip link set net1 address 02:00:00:00:00:99"),
        "plain": lend(devices, [{}, {}]),
        "refusals": [refusal(devices[0], {"trust": True, **wanted}) for wanted in unsupported],
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
