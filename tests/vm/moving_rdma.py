"""Runs in the guest: takes the soft RoCE device `moving` through the `network` driver's moves, and prints each result.

The guest has no RDMA card. /sys/devices/virtual has the same folders for soft RoCE as a card has for its own device, so
it stands in for the card.
"""

import json
import subprocess
import time
from pathlib import Path

import devlet
from devlet.agent.host import NodeHost
from devlet.drivers.network import rdma_netlink
from devlet.drivers.network.rdma import present_edits
from devlet.drivers.network.rdma_moves import RdmaMoves
from devlet.hardware.rdma import RdmaDevice
from devlet.platform.root import HostRoot

RdmaDevice.parent = None
host = NodeHost("lab", HostRoot(Path("/")), "")
device = devlet.Device("card", "fast", data={"name": "card", "folder": "/sys/devices/virtual", "rdma": "verbs"})
allocation = devlet.Allocation(id="a", devices=(device,), exclusive=(device,), params=None, api="dra")
moves = RdmaMoves(host, allocation)
sandbox = devlet.Sandbox(id="s", netns="/run/netns/pod", pod_namespace="n", pod_name="p", pod_uid="u")
seen = {}


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def places():
    return [list(rdma_netlink.names_in(each).values()) for each in (rdma_netlink.NODE, Path(sandbox.netns))]


def nodes():
    return [Path(node.host_path).name for node in present_edits(host, device).device_nodes]


def refusal(step, *arguments):
    try:
        step(*arguments)
    except (devlet.NotYet, devlet.Rejected) as error:
        return type(error).__name__
    return None


def scenario():
    seen["would renumber"] = moves.would_renumber(device)
    moves.renumber(device)
    seen["before"] = [places(), nodes()]
    if refused := refusal(moves.move_in, device, sandbox):
        seen["refused"] = [refused, refusal(moves.take_back), places()]
        return
    seen["in"] = [moves.move_in(device, sandbox), refusal(moves.take_back), places()]
    seen["nodes"] = nodes()
    seen["opens"] = "hca_id" in sh("ip netns exec pod /labvm/verbs/run ibv_devinfo -d moving")
    sh("ip netns exec pod rdma dev set moving name other")
    moves.move_out(sandbox)
    seen["out"] = [refusal(moves.take_back), places()]
    moves.move_in(device, sandbox)
    sh("ip netns exec pod rdma dev set moving name other; ip netns delete pod")
    while places()[0] != ["other"]:
        time.sleep(0.1)
    moves.move_out(sandbox)
    seen["namespace ended"] = [refusal(moves.take_back), places()]


sh("ip netns add pod")
try:
    scenario()
finally:
    sh("! test -e /run/netns/pod || ip netns delete pod")
    print(json.dumps(seen))
