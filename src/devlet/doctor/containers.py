"""Whether a pod's containers work, and whether a failure has anything to do with a device.

Kubernetes does not know why a program ended. So a failure is blamed on a device only with evidence: the log ends with
an error about a device node, or the container's device is known to be unusable. Any other failure is a finding too,
but one that points away from the devices. A log is written by the pod's author, so only a short part is read.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from devlet.doctor.cluster import ClusterReader, container_resources
from devlet.doctor.device_access import DENIED_FIX, is_device_path
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding, not_checked

STALE_FIX = "restart the container; with 'onReplug: restart' in the driver's entry, devlet does that by itself"

_STARTING = (None, "ContainerCreating", "PodInitializing")
# The kubelet forgets a container's crashes once it has run for 10 minutes.
_STABLE_SECONDS = 600
_LAST_LINES, _LINE_LIMIT = 5, 400
_DEVICE_PATH = re.compile(r"(?<![\w./])/dev/[\w./:+-]*\w")
# How C libraries and runtimes spell the errors of open(2), each with the check that reports it and its fix.
_DENIED = re.compile("permission denied|EACCES", re.IGNORECASE)
_GONE = re.compile("no such device|input/output error|i/o error|ENXIO|ENODEV", re.IGNORECASE)
_ABSENT = re.compile("no such file|nonexistent directory|does not exist|ENOENT", re.IGNORECASE)
_FORBIDDEN = re.compile("operation not permitted|EPERM", re.IGNORECASE)
_BUSY = re.compile("resource busy|EBUSY", re.IGNORECASE)
_FIXES = {
    _DENIED: ("access", DENIED_FIX),
    _FORBIDDEN: ("access", "check the device's 'permissions' in the config, and the capabilities that its use needs"),
    _GONE: ("device", f"check that the device is plugged in; if it was replugged, {STALE_FIX}"),
    _ABSENT: ("device", "give the program the path that 'devlet devices' shows, or set the path in the config"),
    _BUSY: ("device", "stop whatever else has the device open: a program on the host, or a pod that shares it"),
}


@dataclass(frozen=True)
class Container:
    spec: Object
    status: Object
    runs_once: bool
    """True if an exit with status 0 is the container's proper end."""

    @property
    def name(self) -> str:
        return str(self.spec["name"])

    @property
    def has_devices(self) -> bool:
        return bool(container_resources(self.spec) or (self.spec.get("resources") or {}).get("claims"))

    def state(self, kind: str) -> Object | None:
        return (self.status.get("state") or {}).get(kind)

    @property
    def last_end(self) -> Object:
        return self.state("terminated") or (self.status.get("lastState") or {}).get("terminated") or {}

    @property
    def is_crashing(self) -> bool:
        """True at every point of a crash loop: in the kubelet's pause, after an exit, and during the short run."""
        if (waiting := self.state("waiting")) is not None:
            return waiting.get("reason") == "CrashLoopBackOff"
        end, is_repeated = self.last_end, self.status.get("restartCount", 0) >= 2
        if (running := self.state("running")) is None:
            return bool(end.get("exitCode") or (end and is_repeated and not self.runs_once))
        if not (is_repeated and end.get("startedAt") and end.get("finishedAt")):
            return False
        # A run that has clearly outlasted the previous one has got past the failure.
        last_run = seconds_since(end["startedAt"]) - seconds_since(end["finishedAt"])
        return last_run < _STABLE_SECONDS and seconds_since(running["startedAt"]) < last_run + 10

    @property
    def trouble(self) -> str | None:
        """Completes a sentence about the container, if it crashes or cannot start."""
        if self.is_crashing:
            end, restarts = self.last_end, self.status.get("restartCount", 0)
            how = f"{end.get('reason', 'Error')}, exit status {end.get('exitCode', 'unknown')}"
            said = "".join(f": {line}" for line in _message_lines(end.get("message", ""))[-1:])
            return f"is crash-looping ({how}, {restarts} restarts){said}" if restarts else f"has failed ({how}){said}"
        waiting = self.state("waiting") or {}
        if waiting.get("reason") not in _STARTING:
            return f"cannot start ({waiting['reason']}): {waiting.get('message', 'no reason is given')}"
        return None


def seconds_since(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def containers_of(pod: Object) -> Iterator[Container]:
    for specs, statuses in (("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")):
        by_name = {each["name"]: each for each in pod["status"].get(statuses) or ()}
        usual = pod["spec"].get("restartPolicy", "Always") if specs == "containers" else "OnFailure"
        for spec in pod["spec"].get(specs) or ():
            yield Container(spec, by_name.get(spec["name"], {}), spec.get("restartPolicy", usual) != "Always")


def _message_lines(text: str) -> list[str]:
    """Indented lines are left out. They are the frames of a stack trace, which some languages print after the error."""
    return [line[:_LINE_LIMIT] for line in text.splitlines() if line[:1].strip()]


def _device_error(pod: Object, container: Container, log: str) -> Result | None:
    """A program may probe for a device that it can do without, so most errors count only at the end of the log."""
    for age, line in enumerate(reversed(_message_lines(log))):
        if not any(is_device_path(container.spec, path) for path in _DEVICE_PATH.findall(line)):
            continue
        if container.is_crashing:
            errors = list(_FIXES) if age < _LAST_LINES else []
        else:  # A node's owner and mode do not change while the container runs, so a denial stays true.
            errors = [_DENIED, _GONE] if age == 0 else [_DENIED]
        if error := next((each for each in errors if each.search(line)), None):
            check, fix = _FIXES[error]
            if error is _ABSENT and not container.has_devices:
                owners = ", ".join(each.name for each in containers_of(pod) if each.has_devices) or "no container"
                fix = f"the pod's devices go to {owners}; list the limit or the claim in this container's resources"
            return finding(check, f"container {container.name} {container.trouble or 'runs'}; it logs: {line}", fix)
    return None


async def _check_container(
    cluster: ClusterReader, pod: Object, container: Container, held: Sequence[Result]
) -> list[Result]:
    name, meta, results = container.name, pod["metadata"], []
    is_running = container.state("running") is not None
    may_be_device = container.is_crashing and container.last_end.get("reason") not in ("OOMKilled", "StartError")
    if may_be_device or (is_running and container.has_devices and not container.is_crashing):
        try:
            log = await cluster.log_of(pod, name, previous=is_running and container.is_crashing)
        except CannotCheck as reason:
            log, results = "", [not_checked("log", f"the log of container {name} cannot be read: {reason}")]
        last_words = container.last_end.get("message", "") if container.is_crashing else ""
        if error := _device_error(pod, container, f"{log}\n{last_words}"):
            return [error]
    trouble = container.trouble
    if is_running and container.status.get("ready") is False and not trouble and not container.runs_once:
        trouble, may_be_device = "runs, but is not ready", True
    if not trouble:
        return results
    suspects = {each.result for each in held if may_be_device and container.has_devices}
    if "finding" in suspects:
        fix = "fix the device first, as it is the likely cause; then look at the container again"
        return [*results, finding("device", f"container {name} {trouble}", fix)]
    where = f"-n {meta['namespace']} {meta['name']}"
    verdict = "check its device as above" if "not-checked" in suspects else "nothing points to a device"
    fix = f"{verdict}; see 'kubectl describe pod {where}' and 'kubectl logs {where} -c {name}'"
    return [*results, finding("container", f"container {name} {trouble}", fix)]


async def check_containers(cluster: ClusterReader, pod: Object, held: Sequence[Result] = ()) -> list[Result]:
    """`held` has the results of the checks of the pod's devices."""
    return [result for each in containers_of(pod) for result in await _check_container(cluster, pod, each, held)]
