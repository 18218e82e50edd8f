"""Sets up the soak's driver on a node, and builds pods that lock the devices that they are given.

Each device is a lock file in a host folder that the driver and all pods share. A container takes a `flock` on the file
of each of its devices and writes to the journal in the same folder. The tests in tests/node use this too.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dev import harness
from dev.harness.api import Object
from dev.soak.journal import Line, read

Api = Literal["device-plugin", "dra"]
APIS: tuple[Api, ...] = ("device-plugin", "dra")

FOREVER = 2**31 - 1
LOCK_NODES = "$(ls /dev/locks)"

# The shell keeps each lock's descriptor, so the kernel frees it when the container's last process dies, and no sooner.
_HOLD = """
note() { read now _ </proc/uptime; echo "$now $1 $HOSTNAME $2" >>/shared/journal; }
trap 'exit 0' TERM
%(trap)s
descriptor=20 devices=%(devices)s
for device in $devices; do
  eval "exec $descriptor>>/shared/$device.lock"
  /shared/bin/loader --library-path /shared/bin /shared/bin/flock --nonblock $descriptor || note clash $device
  descriptor=$((descriptor + 1))
done
for device in $devices; do note start $device; done
sleep %(seconds)s & wait
for device in $devices; do note end $device; done
"""


def hold(seconds: float, *, ignores_sigterm: bool = False, devices: str = LOCK_NODES) -> str:
    """A container's shell script, which locks its devices for that long."""
    return _HOLD % {"trap": "trap '' TERM" if ignores_sigterm else "", "devices": devices, "seconds": seconds}


def pods_with_processes() -> set[str]:
    """The UIDs of the pods that have a process on this machine. The kubelet names a pod's cgroup after its UID."""
    uids: set[str] = set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has just ended.
            uids.update(re.findall(r"pod([0-9a-f_-]{36})", (path / "cgroup").read_text()))
    return {uid.replace("_", "-") for uid in uids}


@dataclass(frozen=True)
class Pool:
    """The devices of one entry."""

    ids: Sequence[str]
    in_container: str = LOCK_NODES
    """Shell code that gives the IDs of a container's devices, from its device nodes."""


class Rig:
    def __init__(
        self, cluster: harness.Cluster, driver: str, count: int, *, entries: int = 1, **settings: object
    ) -> None:
        """With several `entries`, each offers the same devices under a driver name of its own."""
        self.cluster = cluster
        self.driver = driver
        self.drivers = [driver, *(f"twin-{number}.{driver}" for number in range(1, entries))]
        self.count = count
        self.resource = f"{driver}/lock"
        self.plugin_folder = cluster.node.path(f"/var/lib/kubelet/plugins/{driver}")
        self.shared_on_node = f"/var/lib/kubelet/plugins/{driver}/data"
        self.shared = cluster.node.path(self.shared_on_node)
        self.config = cluster.logs / f"{driver}.yaml"
        entry = {"type": f"{Path(__file__).with_name('driver.py')}:Locks", "folder": self.shared_on_node}
        self._listed = [{**entry, "name": name, "count": count, **settings} for name in self.drivers]
        self.config.write_text(json.dumps({"drivers": self._listed}))
        self.pools = [Pool([f"lock-{index}" for index in range(count)])] * entries
        _install_flock(self.shared / "bin")
        (self.shared / "journal").touch()

    def add_entry(self, name: str, keys: Object, pool: Pool) -> None:
        """Add an entry that offers other devices as its resource `lock`."""
        self.drivers.append(name)
        self.pools.append(pool)
        self._listed.append({"name": name, **keys})
        self.config.write_text(json.dumps({"drivers": self._listed}))

    def start_agent(self, *arguments: str, wait: bool = True) -> harness.Agent:
        return self.cluster.start_agent("--config", self.config, *arguments, wait=wait)

    def pod(
        self,
        name: str,
        api: Api | None,
        script: str,
        *,
        count: int = 1,
        init: str | None = None,
        entry: int = 0,
        **spec: Any,
    ) -> Object:
        """`init` is an init container's script. With one, the main container gets devices only if it locks them."""
        limits = {f"{self.drivers[entry]}/lock": count} if api == "device-plugin" else {}
        claims = ["locks"] if api == "dra" else []
        body = harness.pod(name, limits=limits, claims=claims, script=script, **spec)
        [main] = body["spec"]["containers"]
        main["volumeMounts"] = [{"name": "shared", "mountPath": "/shared"}]
        body["spec"]["volumes"] = [{"name": "shared", "hostPath": {"path": self.shared_on_node}}]
        template = self.template(count, entry)["metadata"]["name"]
        body["spec"]["resourceClaims"] = [{"name": each, "resourceClaimTemplateName": template} for each in claims]
        if init is not None:
            body["spec"]["initContainers"] = [{**main, "name": "init", "command": ["sh", "-c", init]}]
            if "flock" not in script:
                del main["resources"]
        return body

    def template(self, count: int = 1, entry: int = 0) -> Object:
        """The ResourceClaimTemplate that a pod needs in its namespace to claim `count` devices."""
        return harness.claim_template(f"x{count}-of-entry-{entry}", self.drivers[entry], count=count)

    def journal(self) -> list[Line]:
        return read(self.shared)

    def noted(self, what: str, who: str | None = None) -> list[Line]:
        """The journal's lines of one kind, from one pod or allocation or from all."""
        return [line for line in self.journal() if line.what == what and who in (None, line.who)]

    def run(self, namespace: harness.Namespace, pod: Object) -> str:
        """Create the pod, and return the device that it locks."""
        name = pod["metadata"]["name"]
        namespace.apply(pod)
        return namespace.wait_for(f"pod {name} to lock its device", lambda: self.noted("start", name))[0].device

    def status(self, entry: int = 0) -> dict[str, Object]:
        """What `devlet status` shows of each device, by ID."""
        # The command fails if another driver's agent has died, but it still reports on this driver.
        command = ["sh", "-c", '"$0" -m devlet status -o json || true', sys.executable]
        drivers = json.loads(self.cluster.node.run(*command))["drivers"]
        name = self.drivers[entry]
        return {device["id"]: device for each in drivers if each["name"] == name for device in each["devices"]}

    def healthy(self) -> set[str]:
        """The devices that the kubelet takes for healthy, from its Device Plugin checkpoint."""
        checkpoint = self.cluster.node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
        return set(json.loads(checkpoint.read_text())["Data"]["RegisteredDevices"].get(self.resource) or ())

    def published(self) -> set[str]:
        return set(self.cluster.devices(self.driver))


def _install_flock(folder: Path) -> None:
    """Debian's busybox has no flock, so pods borrow the machine's, with its libraries."""
    program = shutil.which("flock") or "flock"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(program, folder)
    needs = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    for arrow, library in re.findall(r"(=> )?(/\S+)", needs):
        shutil.copy(library, folder if arrow else folder / "loader")
