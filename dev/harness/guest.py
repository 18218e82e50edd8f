"""A virtual machine with a real kernel and udev, whose hardware a test can plug and unplug.

`dev/harness/labvm` starts QEMU. This module runs commands in the guest through that script, and changes the hardware
through QMP, which is QEMU's control protocol. `plug` and `unplug` return when QEMU has made the change. The kernel and
udev follow some time later, so a test waits for what it needs, such as a link under /dev.
"""

import contextlib
import json
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dev.harness.cluster import Cluster
from dev.harness.script import LABVM, Argument, call, held
from dev.harness.waiting import wait_for

# Only a failing test waits this long. The emulated processor is slow, and slower still on a busy machine.
TIMEOUT_SECONDS = 180.0

_FREE_PCI_SLOTS = ("spare1", "spare2", "spare3", "spare4")


class Guest:
    name = "lab"

    def __init__(self, state: Path) -> None:
        self._state = state
        self._settings = {"LABVM": str(state)}
        self._plugged: dict[str, dict[str, Any]] = {}

    def run(self, *argv: Argument, timeout: float = TIMEOUT_SECONDS) -> str:
        """Run a program in the guest as root, and return what it printed. Raises if it fails."""
        return call(LABVM, ["exec", *argv], self._settings, timeout)

    def shell(self, script: str) -> str:
        """What a shell script prints in the guest, less the last newline. Raises if any of its commands fails."""
        return self.run("sh", "-ec", script).strip()

    def wait_until(self, script: str) -> str:
        """Run a shell script again and again until it succeeds, and return what it then printed."""
        return self.run("timeout", f"{TIMEOUT_SECONDS - 5:g}", "sh", "-c", _RETRY, "retry", script).strip()

    def qmp(self, command: str, **arguments: Any) -> Any:
        """Send one command to QEMU, and return its result."""
        with socket.socket(socket.AF_UNIX) as qemu:
            qemu.settimeout(TIMEOUT_SECONDS)
            qemu.connect(str(self._state / "qmp.sock"))
            with qemu.makefile() as lines:
                # QEMU sends a greeting first, and events at any time.
                answers = (each for each in map(json.loads, lines) if "return" in each or "error" in each)
                for request in ({"execute": "qmp_capabilities"}, {"execute": command, "arguments": arguments}):
                    qemu.sendall(json.dumps(request).encode())
                    if "error" in (answer := next(answers)):
                        raise RuntimeError(f"QEMU refused {request}: {answer['error']['desc']}")
        return answer["return"]

    def plug(self, id: str, driver: str, **properties: Any) -> None:
        """Add one of QEMU's devices, as in `plug("speaker", "usb-audio", port="3", audiodev="silence")`."""
        self.qmp("device_add", id=id, driver=driver, **properties)
        self._plugged[id] = properties

    def plug_disk(self, id: str, file: Path, *, serial: str | None = None) -> None:
        """Add a virtio disk that holds `file`. With a serial, udev links it as /dev/disk/by-id/virtio-SERIAL."""
        taken = [properties.get("bus") for properties in self._plugged.values()]
        slot = next(slot for slot in _FREE_PCI_SLOTS if slot not in taken)
        self.qmp("blockdev-add", **{"node-name": id}, driver="raw", file={"driver": "file", "filename": str(file)})
        self.plug(id, "virtio-blk-pci", bus=slot, drive=id, **({"serial": serial} if serial else {}))

    def unplug(self, id: str) -> None:
        """Remove a device. A USB device goes at once, and a PCI device when the guest's kernel has let go of it."""
        properties = self._plugged.pop(id)
        self.qmp("device_del", id=id)
        wait_for(f"QEMU to remove {id}", lambda: not self._has_device(id), timeout=TIMEOUT_SECONDS)
        if "drive" in properties:
            self._remove_backend("blockdev-del", **{"node-name": id})
        if "chardev" in properties:
            self._remove_backend("chardev-remove", id=properties["chardev"])

    def unplug_all(self) -> None:
        for id in reversed(list(self._plugged)):
            self.unplug(id)

    def reset(self) -> None:
        """Reboot as after a power cut: whatever the guest has not written to its disk is lost. Devices stay plugged."""
        call(LABVM, ["reset"], self._settings)

    @contextlib.contextmanager
    def serial_adapter(self, serial: str) -> Iterator["SerialAdapter"]:
        """A USB serial adapter with that serial number. It is not plugged in yet."""
        path = self._state / f"line-{serial}.sock"
        address = {"type": "unix", "data": {"path": str(path)}}
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
            adapter = SerialAdapter(self, serial, listener, address)
            try:
                yield adapter
            finally:
                if adapter.id in self._plugged:
                    adapter.unplug()
                path.unlink()

    def _has_device(self, id: str) -> bool:
        return any(child["name"] == id for child in self.qmp("qom-list", path="/machine/peripheral"))

    def _remove_backend(self, command: str, **arguments: str) -> None:
        """QEMU frees a removed device a moment after it stops listing it. Until then its file or socket is in use."""

        def removed() -> bool:
            with contextlib.suppress(RuntimeError):
                self.qmp(command, **arguments)
                return True
            return False

        wait_for(f"QEMU to accept {command} {arguments}", removed, timeout=TIMEOUT_SECONDS)


_RETRY = 'until out=$(sh -ec "$1" 2>/dev/null); do sleep 0.3; done; echo "$out"'


class SerialAdapter:
    """An FTDI adapter, 0403:6001. The test is at the far end of its serial line."""

    def __init__(self, guest: Guest, serial: str, listener: socket.socket, address: dict[str, Any]) -> None:
        self.id = f"adapter-{serial}"
        self.link = f"/dev/serial/by-id/usb-QEMU_QEMU_USB_SERIAL_{serial}-if00-port0"
        self._guest, self._serial, self._listener, self._address = guest, serial, listener, address
        self._line: socket.socket | None = None
        self._received = bytearray()

    def plug(self, port: int) -> str:
        """Plug it into USB port 1 to 4, with a new line that holds no old bytes. Returns its tty, as "ttyUSB0"."""
        backend = {"type": "socket", "data": {"addr": self._address, "server": False}}
        self._guest.qmp("chardev-add", id=self.id, backend=backend)
        self._line, self._received = self._listener.accept()[0], bytearray()
        threading.Thread(target=_keep_reading, args=(self._line.dup(), self._received), daemon=True).start()
        properties = {"chardev": self.id, "serial": self._serial, "port": str(port), "always-plugged": True}
        self._guest.plug(self.id, "usb-serial", **properties)
        return os.path.basename(self._guest.wait_until(f"readlink -e {self.link}"))

    def unplug(self) -> None:
        assert self._line, "the adapter is not plugged in"
        self._guest.unplug(self.id)
        self._line.close()
        self._line = None
        self._guest.wait_until(f"! test -L {self.link}")

    def send(self, data: bytes) -> None:
        assert self._line, "the adapter is not plugged in"
        self._line.sendall(data)

    def received(self) -> bytes:
        """All that the guest has written to the adapter since it was plugged in."""
        return bytes(self._received)


def _keep_reading(line: socket.socket, received: bytearray) -> None:
    """QEMU stops the whole guest while a serial line's socket is full, so the line is read until QEMU closes it."""
    with line, contextlib.suppress(ConnectionError):
        while data := line.recv(1 << 16):
            received += data


@contextlib.contextmanager
def start_guest(logs: Path, cluster: Cluster | None = None, images: Sequence[Path] = ()) -> Iterator[Guest]:
    """Boot a guest for one `with` block. Raises `Unavailable` on a machine that cannot run one.

    With a `cluster`, the guest becomes its only node, so every pod runs in the guest. It has the busybox image and the
    image archives in `images`. The guest's logs are copied to `logs` at the end.
    """
    state = Path(tempfile.gettempdir(), f"labvm-{os.getpid()}-{os.urandom(4).hex()}")
    settings = {"LABVM": str(state), "JOIN": ""}
    if cluster:
        settings |= {**cluster.node.settings, "JOIN": "1", "IMAGES": " ".join(map(str, images))}
    with held(LABVM, settings, logs):
        guest = Guest(state)
        try:
            if cluster:
                _become_only_node(guest, cluster)
            yield guest
        finally:
            shutil.copytree(state / "log", logs / guest.name, dirs_exist_ok=True)
            for program in ("kubelet", "containerd") if cluster else ():
                (logs / guest.name / f"{program}.log").write_text(guest.run("cat", f"/var/log/{program}.log"))


def _become_only_node(guest: Guest, cluster: Cluster) -> None:
    for node in cluster.nodes:
        node.stop("kubelet")
        node.stop("containerd")
        cluster.api.delete("Node", node.name)
    cluster.worker, cluster.timeout = guest.name, TIMEOUT_SECONDS

    def takes_pods() -> bool:
        node = cluster.api.get("Node", guest.name)
        conditions = [(each["type"], each["status"]) for each in node["status"]["conditions"]] if node else []
        return bool(node and ("Ready", "True") in conditions and not node["spec"].get("taints"))

    def kubelet_log() -> str:
        return guest.run("tail", "-n", "30", "/var/log/kubelet.log")

    wait_for("the guest's node to take pods", takes_pods, timeout=TIMEOUT_SECONDS, explain=kubelet_log)
