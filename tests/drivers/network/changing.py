"""Lends the veth `spare` to a pretend pod on the real kernel. Run it in a network namespace of its own.

The argument is a shell command that plays the pod. This prints the interface before and after, as `ip` shows it.
"""

import ctypes
import json
import platform
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import devlet
from devlet.agent.host import NodeHost
from devlet.drivers.network import link_settings, moving, netlink
from devlet.drivers.network.interfaces import MOVED
from devlet.drivers.network.settings import Interfaces, NetworkSettings
from devlet.platform.root import HostRoot

DEVICE = devlet.Device("link-spare", "fast", data={"name": "spare", "folder": None})
BPF_CALL = {"x86_64": 321, "aarch64": 280}[platform.machine()]


def spare():
    return next(link for link in netlink.links() if link.name == "spare")


def shown():
    return json.loads(subprocess.check_output(["ip", "-details", "-json", "link", "show", "spare"]))[0]


def attach_xdp():
    """A program that passes every packet. `ip` could load it only from a compiled file."""
    code = ctypes.create_string_buffer(struct.pack("=BBhiBBhi", 0xB7, 0, 0, 2, 0x95, 0, 0, 0))
    licence = ctypes.create_string_buffer(b"MIT")
    request = struct.pack("=IIQQ", 6, 2, ctypes.addressof(code), ctypes.addressof(licence)).ljust(120, b"\0")
    if (file := ctypes.CDLL(None).syscall(BPF_CALL, 5, request, len(request))) < 0:
        sys.exit("no BPF")
    netlink._change(spare(), netlink._SETLINK, netlink.packed(0x802B, netlink.packed(1, struct.pack("=i", file))))


def main(root, pod):
    allocation, before = SimpleNamespace(state={MOVED: {DEVICE.id: "net1"}}), shown()
    link_settings.record(allocation, DEVICE, spare())
    attach_xdp() if pod == "xdp" else subprocess.run(["sh", "-ec", pod], check=True)
    changed = shown()
    link_settings.record(allocation, DEVICE, spare())  # as an attach that is run again does
    allocation.state = json.loads(json.dumps(allocation.state))
    settings = NetworkSettings(interfaces={"fast": Interfaces(names=["spare"])})
    problems = moving.take_back(NodeHost("node-1", HostRoot(root), ""), settings, allocation, DEVICE)
    print(json.dumps({"before": before, "changed": changed, "after": shown(), "problems": problems}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
