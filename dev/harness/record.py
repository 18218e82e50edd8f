"""Boots the virtual machine, plugs in hardware of every kind, and records it for the quick tests.

Run it as `python -m dev.harness.record`. It rewrites tests/recordings/lab.json. Devices are added one at a time, so
that the kernel gives them the same names and numbers in every run.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from dev.harness.guest import Guest, start_guest
from dev.harness.recording import LAB
from dev.harness.script import Unavailable

_MIB = 1 << 20
_SECTOR_BYTES = 512


def _add_adapter(guest: Guest, port: str, serial: str) -> None:
    id = f"adapter-{serial}"
    guest.qmp("chardev-add", id=id, backend={"type": "null", "data": {}})
    guest.plug(id, "usb-serial", chardev=id, port=port, serial=serial, **{"always-plugged": True})
    guest.wait_until(f"test -e /dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_{serial}-if00-port0")


def _add_usb_devices(guest: Guest, scratch: Path) -> None:
    _add_adapter(guest, "1", "A1")
    guest.plug("hub", "usb-hub", port="2")
    _add_adapter(guest, "2.1", "00000417")
    guest.plug("keyboard", "usb-kbd", port="2.2", serial="K1")
    guest.wait_until("test -e /dev/hidraw0")
    guest.plug("speaker", "usb-audio", port="3", serial="S1", audiodev="silence")
    guest.wait_until("test -e /dev/snd/controlC1")
    guest.plug("stick", "usb-storage", port="4", serial="D1", drive=_drive(guest, scratch, "stick"))
    guest.wait_until("ls /dev/disk/by-id/usb-*D1*")


def _empty_image(path: Path) -> Path:
    path.write_bytes(bytes(16 * _MIB))
    return path


def _partitioned_image(path: Path) -> Path:
    """A disk with a DOS partition table, and ext4 in its one partition."""
    start, size = _MIB, 8 * _MIB
    partition = struct.pack("<4xB3xII", 0x83, start // _SECTOR_BYTES, size // _SECTOR_BYTES)
    with _empty_image(path).open("r+b") as image:
        image.write(struct.pack("<440xI2x64s2s", 0x1AB, partition, b"\x55\xaa"))
    options = ["-q", "-F", "-L", "data", "-U", "00000000-0000-4000-8000-000000000001", "-E", f"offset={start}"]
    subprocess.run(["/sbin/mkfs.ext4", *options, path, f"{size // 1024}k"], check=True)
    return path


def _drive(guest: Guest, scratch: Path, name: str) -> str:
    file = {"driver": "file", "filename": str(_empty_image(scratch / name))}
    guest.qmp("blockdev-add", **{"node-name": f"{name}-drive"}, driver="raw", file=file)
    return f"{name}-drive"


def _add_disks(guest: Guest, scratch: Path) -> None:
    """Each has the names that one cloud gives, as far as QEMU can set them. It cannot set an NVMe disk's model."""
    guest.plug_disk("brightbox", _empty_image(scratch / "brightbox"), serial="vol-ab12c")
    guest.wait_until("test -e /dev/disk/by-id/virtio-vol-ab12c")
    guest.plug_disk("mounted", _partitioned_image(scratch / "mounted"), serial="vol-inuse")
    guest.wait_until("test -e /dev/disk/by-id/virtio-vol-inuse-part1")
    guest.shell("mkdir '/run/my data'; mount /dev/disk/by-id/virtio-vol-inuse-part1 '/run/my data'")

    guest.plug("aws", "nvme", bus="spare3", serial="vol0a1b2c3d4e5f60718", drive=_drive(guest, scratch, "aws"))
    guest.wait_until("ls /dev/disk/by-id/nvme-*vol0a1b2c3d4e5f60718")

    guest.plug("scsi", "virtio-scsi-pci", bus="spare4")
    guest.wait_until("grep -x virtio_scsi /sys/class/scsi_host/*/proc_name")
    scsi_disks: dict[str, dict[str, Any]] = {
        "hetzner": {"vendor": "HC", "product": "Volume", "serial": "101234567", "device_id": "101234567"},
        "gce": {"vendor": "Google", "product": "PersistentDisk", "device_id": "pod-data"},
    }
    for cloud, names in scsi_disks.items():
        guest.plug(cloud, "scsi-hd", bus="scsi.0", drive=_drive(guest, scratch, cloud), **names)
        guest.wait_until(f"ls /dev/disk/by-id/scsi-*{names['device_id']}")


def _add_virtual_functions(guest: Guest) -> None:
    """The first keeps its network interface, and the second is bound to vfio-pci."""
    card = "/sys/class/net/enp1s0/device"
    guest.shell(f"ip link set enp1s0 up; echo 2 >{card}/sriov_numvfs")
    guest.wait_until(f"ls -d {card}/virtfn0/net/enp* {card}/virtfn1/net/enp*")
    guest.shell(f"""
        cd -P {card}/virtfn1
        echo vfio-pci >driver_override
        basename "$PWD" >driver/unbind
        basename "$PWD" >/sys/bus/pci/drivers_probe
    """)


def record(scratch: Path) -> str:
    with start_guest(scratch / "logs") as guest:
        _add_usb_devices(guest, scratch)
        _add_disks(guest, scratch)
        _add_virtual_functions(guest)
        guest.shell("modprobe vivid n_devs=1 node_types=0x1; udevadm settle")
        return guest.run(sys.executable, "-I", Path(__file__).with_name("capture.py"))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            text = record(Path(scratch))
        except Unavailable as error:
            sys.exit(str(error))
    LAB.write_text(text)
    print(f"wrote {LAB}, {len(text) // 1000} kB")


if __name__ == "__main__":
    main()
