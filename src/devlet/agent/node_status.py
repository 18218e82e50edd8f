"""Collects the status of every driver on this node, including the drivers that cannot answer, and judges it.

`devlet status` and `devlet doctor` both use this, so they agree on what counts as a failure. A driver that does not
answer is listed with the reason among its `problems`, and is never left out.
"""

from pathlib import Path
from typing import Any

from devlet.agent.control import SOCKET_NAME, ask
from devlet.agent.options import holds_dir
from devlet.agent.run_notes import RunNotes, noted_drivers
from devlet.core.withholding import FAILED_PREPARE
from devlet.kube.resource import NO_DRA
from devlet.model.errors import Failure
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot

Status = dict[str, Any]


def _driver_status(name: str, socket: Path, notes: RunNotes) -> Status | None:
    """None if nothing shows that the driver should be running."""
    failure, crashes = notes.failure(), notes.crash_loop()
    try:
        status: Status = {**ask(socket, command="status"), "running": True}
    except PermissionError:
        raise
    except (OSError, Failure) as error:
        if not (failure or crashes or socket.is_socket()):
            return None
        silence = f"its agent does not answer ({getattr(error, 'strerror', None) or error})"
        cause = "it has crashed or been killed" if isinstance(error, ConnectionError) else "it may hang"
        problems = [f"{silence}; {cause}"] if socket.is_socket() and not failure else []
        status = {"name": name, "problems": problems, "devices": [], "skipped": [], "running": False}
    # The note outlasts the failure. A driver that lists a device or has no problem has started since.
    if failure and not status["devices"] and (failures(status) or not status["running"]):
        status["problems"].insert(0, failure)
    status["problems"] += [crashes] if crashes else []
    return status


def driver_statuses(root: HostRoot, kubelet_dir: str) -> dict[str, Status]:
    """By the driver's name. Raises `PermissionError` for a user who may not ask the agents."""
    plugins, shared = root.path(f"{kubelet_dir}/plugins"), root.path(holds_dir(kubelet_dir))
    names = sorted({*names_in(plugins), *noted_drivers(shared)})
    found = {name: _driver_status(name, plugins / name / SOCKET_NAME, RunNotes(shared, name)) for name in names}
    return {name: status for name, status in found.items() if status}


def failures(status: Status) -> list[str]:
    """The driver's problems, less a cluster without DRA. A driver that serves only DRA reports that separately."""
    return [problem for problem in status["problems"] if problem != NO_DRA]


def is_broken(device: Status) -> bool:
    """True if the device needs somebody's attention. A slow release ends by itself.

    A cordon is deliberate, and says that somebody attends to the device. So only a holder can make its fault matter.
    """
    if device.get("cordons") and not device["holders"]:
        return False
    return device["state"] in ("faulty", "out-of-service", "stale") or device.get("withheld") == FAILED_PREPARE


def is_sound(status: Status) -> bool:
    return not failures(status) and not any(map(is_broken, status["devices"]))
