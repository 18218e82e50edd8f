"""The checks that the soak makes on the node before its pods come and after they have gone.

Before, it shows that its detectors work. After, it finds out whether every device can be used again, and which files
the agent has left behind.
"""

import contextlib
import itertools
from collections.abc import Sequence

from dev import harness
from dev.soak import driver, journal
from dev.soak.rig import FOREVER, Api, Rig, hold, pods_with_processes

_PERMANENT_FILES = {"owner.lock", "ledger.db", "ledger.db-wal", "ledger.db-shm", "ledger.db-tally"}
_PERMANENT_FILES |= {"data/exec", "data/exec/locks", "data/exec/state"}  # These are an `exec` entry's.
# The agent sweeps once a minute, and the kubelet looks for claims to unprepare as often.
_SETTLE_SECONDS = 90
# A device is withheld for up to 5 minutes after a failed prepare.
_PAUSE_SECONDS = 310


def prove_detector(rig: Rig, namespace: harness.Namespace) -> None:
    """Share a lock file on purpose. To find no sharing means something only if sharing would have been found."""
    rig.run(namespace, rig.pod("holder", None, hold(FOREVER, devices=journal.DECOY)))
    assert not rig.noted("clash", "holder"), "a pod cannot take a free lock"
    assert namespace.get("Pod", "holder")["metadata"]["uid"] in pods_with_processes(), "a pod's processes are not seen"
    with driver.locked(rig.shared, "hook", journal.DECOY):
        assert rig.noted("clash", "hook"), "a hook does not notice a pod's lock"
    namespace.apply(rig.pod("intruder", None, hold(0, devices=journal.DECOY)))
    namespace.wait_for("a second pod to notice the lock", lambda: rig.noted("clash", "intruder"))
    for pod in namespace.pods():
        rig.cluster.api.delete("Pod", pod, namespace.name)


def out_of_service(rig: Rig, namespace: harness.Namespace, apis: Sequence[Api]) -> list[str]:
    """The devices that devlet does not call free, or that a last pod then does not get through each API and entry."""
    _wait_for_releases(rig)
    with contextlib.suppress(TimeoutError):
        [agent] = rig.cluster.agents
        harness.wait_for("the pauses", lambda: "withheld" not in agent.readiness()[1], timeout=_PAUSE_SECONDS)
    missing: set[str] = set()
    for entry, pool in enumerate(rig.pools):
        if pool not in rig.pools[:entry]:
            missing |= {*pool.ids} - {id for id, device in rig.status(entry).items() if device["state"] == "free"}
    for api, (entry, pool) in itertools.product(apis, enumerate(rig.pools)):
        if devices := {*pool.ids} - missing:
            missing |= devices - _devices_of_new_pod(rig, namespace, api, entry, len(devices))
    return sorted(missing)


def _devices_of_new_pod(rig: Rig, namespace: harness.Namespace, api: Api, entry: int, count: int) -> set[str]:
    name = f"last-{api}-{entry}"
    script = hold(0, devices=rig.pools[entry].in_container)
    namespace.apply(rig.template(count, entry), rig.pod(name, api, script, count=count, entry=entry))
    with contextlib.suppress(TimeoutError):
        namespace.wait_for(name, lambda: namespace.get("Pod", name)["status"]["phase"] in ("Succeeded", "Failed"))
    namespace.delete(name)
    _wait_for_releases(rig)
    return {line.device for line in rig.noted("start", name)}


def _wait_for_releases(rig: Rig) -> None:
    with contextlib.suppress(TimeoutError):  # The report names the devices that were not released.
        harness.wait_for("the releases", lambda: not journal.unreleased(rig.journal()), timeout=_SETTLE_SECONDS)


def plugin_files(rig: Rig) -> set[str]:
    """The files in the CDI and plugin folders, except those that are meant to outlast the agent."""
    node = rig.cluster.node
    folders = ["/run/cdi", *(f"/var/lib/kubelet/{name}" for name in ("device-plugins", "plugins", "plugins_registry"))]
    found = {path for folder in folders for path in node.path(folder).rglob("*")}
    plugins = rig.plugin_folder.parent
    found -= {plugins / driver / name for driver in rig.drivers for name in ("", "data", "links", *_PERMANENT_FILES)}
    found -= {plugins / "_devlet", plugins / "_devlet/places"}  # The folders stay, but not what is in them.
    found -= {
        node.path(f"/var/lib/kubelet/device-plugins/{n}") for n in ("kubelet.sock", "kubelet_internal_checkpoint")
    }
    return {f"/{path.relative_to(node.path('/'))}" for path in found if not path.is_relative_to(rig.shared)}
