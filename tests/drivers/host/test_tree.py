"""The hand-made tree must put each file where the real kernel does, or the tests that use it prove nothing."""

import pytest

from dev.harness.recording import lab_recording

# Each makes by hand one of the devices that were recorded.
COPIES = {
    "adapter behind a hub": lambda tree: tree.plug(
        "1-2.1", "0403:6001", "ttyUSB1", serial="00000417", number=4, product="QEMU USB SERIAL", driver="ftdi_sio"
    ),
    "hub": lambda tree: tree.plug("1-2", "0409:55aa", number=3, hub=True, driver="hub"),
    "keyboard": lambda tree: tree.plug("1-2.2", "0627:0001", "hidraw0", number=5, driver="usbhid"),
    "speaker": lambda tree: tree.plug(
        "1-3", "46f4:0002", "snd/controlC1", "snd/pcmC1D0p", number=6, driver="snd-usb-audio"
    ),
    "disk": lambda tree: tree.plug("2-4", "46f4:0001", "sda", number=2, driver="usb-storage"),
    "gpu": lambda tree: tree.insert(
        "0000:00:06.0", "1af4:1050", "dri/card0", "dri/renderD128", class_="038000", driver="virtio-pci"
    ),
    "vfio function": lambda tree: tree.insert(
        "0000:01:10.2", "8086:10ca", class_="020000", driver="vfio-pci", group=20, behind="0000:00:07.0"
    ),
}


def node_names(uevent):
    return [line for line in uevent.splitlines() if line.startswith(b"DEVNAME=")]


@pytest.mark.parametrize("device", COPIES)
def test_hand_made_device_has_only_what_the_kernel_has(tree, device):
    real = lab_recording()
    COPIES[device](tree)

    made = {f"/{path.relative_to(tree.root)}": path for path in tree.root.rglob("*")}
    assert made
    for name, path in made.items():
        if path.is_symlink():
            assert str(path.readlink()) == real.links[name]
        elif path.name == "uevent":  # Every hand-made node has the same numbers.
            assert node_names(path.read_bytes()) == node_names(real.files[name])
        elif path.is_file() and name.startswith("/dev/"):
            assert name in real.nodes
        elif path.is_file():
            assert path.read_bytes() == real.files[name]
