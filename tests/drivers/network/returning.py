"""Releases a virtual function on the real kernel. Run it in a network namespace of its own.

A veth stands in for the function, with a pretend sysfs that leads each of its names to one PCI device. The arguments
are a folder for that sysfs, and shell commands that play udev: one is run just before each of the driver's renames.
"""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import devlet
from devlet.agent.host import NodeHost
from devlet.drivers.network import moving, netlink
from devlet.drivers.network.interfaces import MOVED
from devlet.drivers.network.settings import Interfaces, NetworkSettings
from devlet.platform.root import HostRoot

ID, FOLDER = "pci-0000-01-10-0", "/sys/devices/0000:01:10.0"
INDEX = 70


def make_sysfs(root):
    function = root / FOLDER.lstrip("/")
    function.mkdir(parents=True)
    (root / "sys/bus/pci/drivers/igbvf").mkdir(parents=True)
    (function / "subsystem").symlink_to("/sys/bus/pci")
    (function / "driver").symlink_to("/sys/bus/pci/drivers/igbvf")
    follow_renames(root)


def follow_renames(root):
    shutil.rmtree(root / "sys/class/net", ignore_errors=True)
    [name] = [link.name for link in netlink.links() if link.index == INDEX]
    (root / "sys/class/net" / name).mkdir(parents=True)
    (root / "sys/class/net" / name / "device").symlink_to(FOLDER)


def main(root, udev_steps):
    logging.basicConfig()
    make_sysfs(root)
    rename = netlink.rename

    def rename_after_udev(link, name):
        if udev_steps:
            subprocess.run(["sh", "-ec", udev_steps.pop(0)], check=True)
            follow_renames(root)
        rename(link, name)

    netlink.rename = rename_after_udev
    settings = NetworkSettings(interfaces={"fast": Interfaces(names=["vf0"])})
    device = devlet.Device(ID, "fast", data={"name": "vf0", "folder": FOLDER})
    error = None
    try:
        allocation = SimpleNamespace(state={MOVED: {ID: "net1"}})
        moving.take_back(NodeHost("node-1", HostRoot(root), ""), settings, allocation, device)
    except devlet.NotYet as raised:
        error = str(raised)
    shown = json.loads(subprocess.check_output(["ip", "-json", "link"]))
    names = {link["ifindex"]: [link["ifname"], *link.get("altnames", ())] for link in shown}
    print(json.dumps({"function": names[INDEX], "other": names[INDEX + 1], "error": error}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
