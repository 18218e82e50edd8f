"""Runs in the guest, in a mount namespace of its own: the agent with the real kernel and the simulated kubelet.

Its arguments are a scenario and a function's address. It prints what the scenario saw, as JSON.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import devlet
from devlet.agent.host import NodeHost
from devlet.drivers.vfio import binding
from devlet.hardware import pci_device
from devlet.platform.root import HostRoot
from devlet.sim import Node
from tests.drivers.vfio.crashes import CASES, NAME, crash_and_recover
from tests.vm.vfio_user import open_device, vendor_of

ROOT = Path("/mnt")
# The rest of the root is the simulator's, which keeps its pods' cgroups and processes there.
REAL = ("/dev", "/run/udev/data", *(f"/sys/{name}" for name in ("bus", "class", "dev", "devices", "kernel", "module")))


def observe(address):
    folder = Path("/sys/bus/pci/devices", address)
    driver = (folder / "driver").resolve().name
    seen = vendor_of(address) if driver == "vfio-pci" else " ".join(each.name for each in folder.glob("net/*"))
    return [driver, (folder / "driver_override").read_text().strip(), seen]


async def crashes(address):
    config = ROOT / "devlet.yaml"
    rule = {"pci": {"address": address}, "bind": True}
    config.write_text(json.dumps({"drivers": [{"type": "vfio", "name": NAME, "resources": {"nic": rule}}]}))
    async with Node(ROOT) as node:
        for path in REAL:
            subprocess.run(["mount", "--bind", path, node.machine.folder(path)], check=True)
        return {
            f"{api}, {step}": await crash_and_recover(node, config, api, step, lambda: observe(address))
            for api, step in CASES
        }


async def hang(address):
    host, state, reasons = NodeHost("lab", HostRoot(Path("/")), str(ROOT)), {}, []

    def give_back():
        try:
            binding.Bindings(host, state).give_back()
        except devlet.NotYet as error:
            return str(error)
        return None

    binding.Bindings(host, state).take(pci_device(host, address), "vfio-pci")
    descriptors = open_device(address)
    reasons.append(give_back())
    driver_while_open = pci_device(host, address).driver
    # A process can open the group between the check and the unbind.
    binding.Bindings._check_closed = lambda *_: None
    usual, binding.WRITE_SECONDS = binding.WRITE_SECONDS, 2
    reasons += [give_back(), give_back()]
    binding.WRITE_SECONDS = usual
    for descriptor in descriptors:
        os.close(descriptor)
    await Node.until(lambda: give_back() is None, 120)
    return {"reasons": reasons, "driver while open": driver_while_open, "after": observe(address)}


if __name__ == "__main__":
    subprocess.run(["mount", "-t", "tmpfs", "root", ROOT], check=True)
    print(json.dumps(asyncio.run({"crashes": crashes, "hang": hang}[sys.argv[1]](sys.argv[2]))))
