"""A host root for tests: a recording of a real kernel, or a hand-made /sys and /dev.

Use the recording where its hardware will do. The hand-made tree is for hardware that QEMU lacks, and for devices that
come and go. test_tree.py checks its layout against the recording.
"""

import itertools
import os
import shutil

from dev.harness.recording import lab_recording

CONTROLLER = "sys/devices/pci0000:00/0000:00:04.0"
CLASS_FOLDERS = {
    "ttyUSB": "{name}/tty",
    "ttyACM": "tty",
    "video": "video4linux",
    "media": ".",
    "hidraw": "0003:0627:0001.0001/hidraw",
    "snd/": "sound/card1",
    "sd": "host0/target0:0:0/0:0:0:0/block",
    "dri/": "drm",
    "accel/": "accel",
    "vfio/devices/": "vfio-dev",
    "dvb/": "dvb",
    "usb/lp": "usbmisc",
    "cdc-wdm": "usbmisc",
    "apex_": "apex",
    "uio": "uio",
    "input/": "input/input2",
    "i2c-": "{name}/i2c-dev",
    "watchdog": "watchdog",
    "ipmi": "ipmi",
    "fwctl/": "fwctl",
    "gpiochip": ".",
    "infiniband/uverbs": "infiniband_verbs",
    "infiniband/": "infiniband_mad",
}


class Tree:
    """`make_node(path)` makes each device node. Without root, an empty file stands for one."""

    def __init__(self, root, make_node=lambda path: path.touch()):
        self.root = root
        self._make_node = make_node
        self._numbers = itertools.count(2)
        self._plugged = {}

    def path(self, host_path):
        return self.root / host_path.lstrip("/")

    def add(self, *host_paths):
        for path in map(self.path, host_paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._make_node(path)

    def remove(self, *host_paths):
        for path in host_paths:
            self.path(path).unlink(missing_ok=True)

    def link(self, host_path, target):
        self._link(self.path(host_path), target)

    def _link(self, link, target):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)

    def _link_within_sysfs(self, link, host_path):
        self._link(link, os.path.relpath(self.path(host_path), link.parent))

    def _write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            if text is not None:
                (folder / name).write_bytes((text if isinstance(text, bytes) else str(text).encode()) + b"\n")

    def _describe(self, folder, node):
        name = node.rpartition("/")[2]
        place = next(place for start, place in CLASS_FOLDERS.items() if node.startswith(start))
        self._write(folder / place.format(name=name) / name, uevent=f"MAJOR=1\nMINOR=3\nDEVNAME={node}")

    def _list(self, bus, folder, nodes):
        """The link comes last and the nodes after it, so that a scan never sees half of the files."""
        link = self.path(f"/sys/bus/{bus}/devices/{folder.name}")
        self._link(link, os.path.relpath(folder, link.parent))
        self._plugged[folder.name] = link, folder, nodes
        self.add(*nodes)

    def plug(self, port, ids, *nodes, serial=None, number=None, hub=False, product=None, driver="cp210x"):
        """A USB device, such as `plug("3-1", "10c4:ea60", "ttyUSB0")`. Returns the path of its raw node."""
        bus, number = int(port.partition("-")[0]), number or next(self._numbers)
        hubs = list(itertools.accumulate(port.split("."), lambda above, step: f"{above}.{step}"))
        folder = self.root.joinpath(CONTROLLER, f"usb{bus}", *hubs)
        vendor, model = ids.split(":")
        self._write(folder, idVendor=vendor, idProduct=model, serial=serial, busnum=bus, devnum=number)
        self._write(folder, bDeviceClass="09" if hub else "00", product=product)
        self._link_within_sysfs(folder / f"{port}:1.0/driver", f"/sys/bus/usb/drivers/{driver}")
        for node in nodes:
            self._describe(folder / f"{port}:1.0", node)
        raw = f"/dev/bus/usb/{bus:03}/{number:03}"
        self._list("usb", folder, [raw, *(f"/dev/{node}" for node in nodes)])
        return raw

    def bind(self, port, node):
        """A kernel driver takes the USB device, and makes a node."""
        _, folder, nodes = self._plugged[port]
        self._describe(folder / f"{port}:1.0", node)
        nodes.append(f"/dev/{node}")
        self.add(f"/dev/{node}")

    def bind_to_device(self, port, *nodes):
        """As `bind`, for a driver that puts its nodes below the USB device itself, as dvb_usb_v2 does."""
        _, folder, listed = self._plugged[port]
        for node in nodes:
            self._describe(folder, node)
            listed.append(f"/dev/{node}")
            self.add(f"/dev/{node}")

    def handle_with_udev(self, port, tty, **properties):
        """Give a USB device's tty what a `udev` rule reads. Hand-made nodes have one number, so use it once."""
        [folder] = self.sysfs(port).glob(f"**/tty/{tty}")
        self._link_within_sysfs(folder / "subsystem", "/sys/class/tty")
        self._link_within_sysfs(self.path("/sys/dev/char/1:3"), f"/{folder.relative_to(self.root)}")
        lines = "\n".join(f"E:{name}={value}" for name, value in properties.items())
        self._write(self.path("/run/udev/data"), **{"c1:3": lines})

    def unbind(self, port):
        """The USB device stays, with its raw node alone."""
        _, folder, nodes = self._plugged[port]
        self.remove(*nodes[1:])
        del nodes[1:]
        shutil.rmtree(folder / f"{port}:1.0")

    def insert(self, address, ids, *nodes, class_="030000", driver=None, numa_node=-1, group=None, behind=""):
        """A PCI device."""
        folder = self.root / "sys/devices/pci0000:00" / behind / address
        vendor, model = ids.split(":")
        self._write(folder, vendor=f"0x{vendor}", device=f"0x{model}", numa_node=numa_node, **{"class": f"0x{class_}"})
        if driver:
            self._link_within_sysfs(folder / "driver", f"/sys/bus/pci/drivers/{driver}")
        if group:
            self._link_within_sysfs(folder / "iommu_group", f"/sys/kernel/iommu_groups/{group}")
        for node in nodes:
            self._describe(folder, node)
        vfio = ["/dev/vfio/vfio", f"/dev/vfio/{group}"] if driver == "vfio-pci" else []
        self._list("pci", folder, [*vfio, *(f"/dev/{node}" for node in nodes)])

    def unplug(self, address):
        link, folder, nodes = self._plugged.pop(address)
        self.remove(*nodes)
        link.unlink()
        shutil.rmtree(folder)

    def sysfs(self, address):
        """The folder of the device on a USB port, or at a PCI address."""
        return self.path(f"/sys/bus/{'pci' if ':' in address else 'usb'}/devices/{address}").resolve()

    def rewrite(self, address, **files):
        """Make a device say something else of itself, as in `rewrite("1-1", serial="A")`."""
        self._write(self.sysfs(address), **files)

    def unpack_recording(self):
        """Add all the hardware that tests/recordings/README.md lists."""
        lab_recording().unpack(self.root)
