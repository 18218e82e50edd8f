"""Holds the kubelet back at boot until an agent on the host can register at once, through systemd's Type=notify.

After a reboot the kubelet admits its pods again. It fails a pod for good unless the plugin has already listed that
pod's devices as healthy (devicesToAllocate in pkg/kubelet/cm/devicemanager/manager.go). It waits for no plugin, and
opens its socket only shortly before. So the agent must have done all its slow work before the kubelet starts: its
imports, the drivers' discovery, and the wait for hardware that is slow to appear. Registering remains a race, which a
slow node can lose: the kubelet gives no plugin a way to delay admission before that plugin has registered.

The wait has a limit, because a broken driver or a lost device must not keep the node from starting.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from devlet.agent.per_driver.supervisor import DriverSupervisor
from devlet.model.allocation import DEVICE_PLUGIN

log = logging.getLogger(__name__)

# The drivers have no common signal while they start, and this polling ends with the start.
_POLL_SECONDS = 0.05


def _waits_for(supervisors: Sequence[DriverSupervisor] | None) -> Iterator[str]:
    """What would make the kubelet reject a pod, if it started now. Pods with claims wait, so DRA does not count."""
    if supervisors is None:
        yield "the config has not been applied"
    for supervisor in (each for each in supervisors or () if DEVICE_PLUGIN in each.apis):
        runtime, name = supervisor.runtime, supervisor.entry.name
        if not (runtime and runtime.core and runtime.device_plugin):
            yield f"{name} has not started"
        elif not runtime.device_plugin.registered_resources():  # Otherwise the kubelet is running already.
            core = runtime.core
            for record in core.ledger.records.values():
                if record.api == DEVICE_PLUGIN and not record.releasing:
                    faulty = (device for device in core.usage.current(record) if device.fault)
                    yield from (f"device {device.id} of {record.holder}: {device.fault}" for device in faulty)


async def notify_systemd(
    address: str, supervisors: Callable[[], Sequence[DriverSupervisor] | None], seconds: float
) -> None:
    """Tell systemd that the agent has started, within `seconds`. `address` is $NOTIFY_SOCKET (sd_notify(3))."""
    deadline = time.monotonic() + seconds
    while reasons := list(_waits_for(supervisors())):
        if time.monotonic() > deadline:
            log.warning("the kubelet is no longer held back, and may reject pods with limits: %s", "; ".join(reasons))
            break
        await asyncio.sleep(_POLL_SECONDS)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        log.error("cannot tell systemd at %s that the agent has started: %s", address, error)
