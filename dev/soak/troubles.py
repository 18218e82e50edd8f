"""Makes the soak's devices misbehave while every program keeps running, and times pods that have no device.

A "trouble" is a period of slow releases, of a failing prepare or of a full disk. None of them should delay a pod that
asks for no device. The tests in tests/node use this too.
"""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from dev import harness
from dev.soak import driver
from dev.soak.observations import FAILING_PREPARE, FULL_DISK, SLOW_RELEASE, now
from dev.soak.rig import Rig

_START_SECONDS = 150


def mount_small_disk(node: harness.Node, folder: str, driver_name: str) -> None:
    """Put a host folder on a file system that is quick to fill. Call it before making the driver's `Rig`.

    The rig's journal gets a file system of its own, so that it can still be written.
    """
    for each in (folder, f"/var/lib/kubelet/plugins/{driver_name}/data"):
        node.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=32m,mode=755", "tmpfs", each)


@contextlib.contextmanager
def trouble(rig: Rig, kind: str) -> Iterator[None]:
    """The trouble lasts as long as the block. A full disk needs `mount_small_disk`."""
    file = {
        SLOW_RELEASE: rig.shared / driver.SLOW_RELEASE_FILE,
        FAILING_PREPARE: rig.shared / driver.FAILING_PREPARE_FILE,
        FULL_DISK: rig.plugin_folder / "ballast",
    }[kind]
    try:
        _fill(file) if kind == FULL_DISK else file.touch()
        yield
    finally:
        file.unlink(missing_ok=True)


def _fill(file: Path) -> None:
    with file.open("wb", buffering=0) as ballast:
        for _ in range(64):
            try:
                ballast.write(bytes(2**20))
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    return
                raise
    raise RuntimeError(f"{file} is not on a small disk")


def time_plain_pod(rig: Rig, namespace: harness.Namespace, name: str) -> float:
    """Run a pod with no device, and return the seconds from its creation until its container had started."""
    script = 'read now _ </proc/uptime; echo "$now" >/shared/$HOSTNAME.new; mv /shared/$HOSTNAME.new /shared/$HOSTNAME'
    created, note = now(), rig.shared / name
    namespace.apply(rig.pod(name, None, script, nodeName=rig.cluster.worker))
    namespace.wait_for(f"pod {name} to start", note.exists, timeout=_START_SECONDS)
    rig.cluster.api.delete("Pod", name, namespace.name)
    return round(float(note.read_text()) - created, 2)
