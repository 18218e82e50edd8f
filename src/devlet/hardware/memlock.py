"""The check of `devlet doctor` for devices that do DMA into a pod's memory, which the kernel must lock.

Kubernetes has no setting for RLIMIT_MEMLOCK, so a container inherits the limit of the runtime's daemon. The
capability IPC_LOCK lifts it.
"""

import contextlib
import re
from collections.abc import Iterator

from devlet.hardware.sysfs import HostFiles, read
from devlet.model.doctor import Result, finding, not_checked, ok

_CHECK = "memory-lock"
# k3s and RKE2 start a containerd of their own, under the same name.
_RUNTIMES = ("containerd", "crio")


def _limits(host: HostFiles) -> Iterator[tuple[str, str]]:
    """Each runtime's name and soft limit. A runtime inside a pod has a PID in two namespaces, and does not count."""
    for process in sorted(host.path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):  # The process has ended.
            name = read(process / "comm")
            if name in _RUNTIMES and not re.search(r"^NSpid:\s+\d+\t\d", read(process / "status"), re.MULTILINE):
                limits = re.findall(r"^Max locked memory +(\d+|unlimited)", read(process / "limits"), re.MULTILINE)
                yield from ((name, limit) for limit in limits)


def check_memory_lock(host: HostFiles, needed_by: str) -> Result:
    if not (limits := list(_limits(host))):
        return not_checked(_CHECK, "no container runtime's process can be seen; run the doctor as root on the node")
    for name, limit in limits:
        if limit != "unlimited":
            return finding(
                _CHECK,
                f"{name}'s containers can lock {int(limit) >> 10} KiB of memory, so {needed_by} fails with ENOMEM in "
                "a pod that does not raise that limit",
                f"set LimitMEMLOCK=infinity in {name}'s systemd unit, or give those pods the capability IPC_LOCK",
            )
    return ok(_CHECK, f"containers can lock any amount of memory for {needed_by}")
