"""The checks before and after the traffic."""

import contextlib
import itertools
from collections.abc import Collection, Sequence

from dev import harness
from dev.soak import driver, journal
from dev.soak.rig import FOREVER, Api, Rig, hold

_DECOY = "decoy"
_LASTING = {"owner.lock", "ledger.db", "ledger.db-wal", "ledger.db-shm", "ledger.db-tally"}
# The agent sweeps once a minute, and the kubelet looks for claims to unprepare as often.
_SETTLE_SECONDS = 90


def prove_detector(rig: Rig, namespace: harness.Namespace) -> None:
    """Share a file on purpose: a count of 0 is worth something only if it could have been more."""
    rig.run(namespace, rig.pod("holder", None, hold(FOREVER, devices=_DECOY)))
    assert not rig.noted("clash", "holder"), "a pod cannot take a free lock"
    with driver.locked(rig.shared, "hook", _DECOY):
        assert rig.noted("clash", "hook"), "a hook does not notice a pod's lock"
    namespace.apply(rig.pod("intruder", None, hold(0, devices=_DECOY)))
    namespace.wait_for("a second pod to notice the lock", lambda: rig.noted("clash", "intruder"))
    for pod in namespace.pods():
        rig.cluster.api.delete("Pod", pod, namespace.name)


def lines(rig: Rig) -> list[journal.Line]:
    return [line for line in rig.journal() if line.device != _DECOY]


def in_service(rig: Rig, namespace: harness.Namespace, apis: Sequence[Api]) -> set[str]:
    """The devices that devlet calls free, and that a last pod then gets through each API and entry."""
    _settle(rig)
    devices = {id for id, device in rig.status().items() if device["state"] == "free"}
    for api, entry in itertools.product(apis, range(len(rig.drivers))):
        devices &= _given(rig, namespace, api, entry, len(devices)) if devices else set()
    return devices


def _given(rig: Rig, namespace: harness.Namespace, api: Api, entry: int, count: int) -> set[str]:
    name = f"last-{api}-{entry}"
    namespace.apply(rig.template(count, entry), rig.pod(name, api, hold(0), count=count, entry=entry))
    with contextlib.suppress(TimeoutError):
        namespace.wait_for(name, lambda: namespace.get("Pod", name)["status"]["phase"] in ("Succeeded", "Failed"))
    namespace.delete(name)
    _settle(rig)
    return {line.device for line in rig.noted("start", name)}


def _settle(rig: Rig) -> None:
    with contextlib.suppress(TimeoutError):  # the report names what is left
        harness.wait_for("the releases", lambda: not journal.unreleased(lines(rig)), timeout=_SETTLE_SECONDS)


def plugin_files(rig: Rig) -> set[str]:
    """Whatever a plugin could have left on the node, less the ledger and the driver's own folder."""
    node = rig.cluster.node
    folders = ["/run/cdi", *(f"/var/lib/kubelet/{name}" for name in ("device-plugins", "plugins", "plugins_registry"))]
    found = {path for folder in folders for path in node.path(folder).rglob("*")}
    plugins = rig.plugin_folder.parent
    found -= {plugins / driver / name for driver in rig.drivers for name in ("", "data", "links", *_LASTING)}
    found -= {plugins / "_devlet", plugins / "_devlet/places"}  # The folders stay, but not what is in them.
    found -= {
        node.path(f"/var/lib/kubelet/device-plugins/{n}") for n in ("kubelet.sock", "kubelet_internal_checkpoint")
    }
    return {f"/{path.relative_to(node.path('/'))}" for path in found if not path.is_relative_to(rig.shared)}


def leftovers(rig: Rig, agent: harness.Agent, before: Collection[str]) -> list[str]:
    """Stops the agent, which takes its own sockets along."""
    agent.terminate()
    return sorted(plugin_files(rig).difference(before))
