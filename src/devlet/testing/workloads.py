"""The pods and claims that the kit gives to a test.

Each wraps the simulator's own object, which the node's thread keeps changing. A method runs on that thread and blocks
until the node has finished reacting. A property returns a copy, so a value that a test holds never changes under it.
"""

import contextlib
import copy
import json
from typing import Any

from devlet.core.record import Record
from devlet.plugins.dra.claims.metadata import CONTAINER_FOLDER
from devlet.sim.node import Node
from devlet.sim.objects import ContainerConfig, Pod, ResourceClaim
from devlet.sim.release import HEALTH
from devlet.sim.waiting import until
from devlet.testing.clock import STUCK_SECONDS
from devlet.testing.leaks import FileTracker
from devlet.testing.thread import NodeThread

# The agent promises to release a device this soon after its pod has gone.
RELEASE_SECONDS = 10


def held_records(node: Node) -> list[Record]:
    """The records in the running agent's ledgers. Each stands for devices that a pod or a claim still holds."""
    runtimes = (runtime for agent in node.agents for runtime in agent.agent.runtimes)
    ledgers = [runtime.core.ledger for runtime in runtimes if runtime.core]
    return [record for ledger in ledgers for record in list(ledger.records.values())]


class SimulatedClaim:
    """A ResourceClaim with one request. `SimulatedNode.claim` makes it."""

    def __init__(self, thread: NodeThread, claim: ResourceClaim) -> None:
        self._thread, self._claim = thread, claim

    @property
    def name(self) -> str:
        return self._claim.name

    @property
    def devices(self) -> list[str]:
        """The names of its allocated devices. It has none before its first pod or after its last."""
        return self._thread.read(lambda: self._claim.devices)

    @property
    def status(self) -> dict[str, Any]:
        """A copy of its status in the API server. What the driver reported is under `devices`."""
        return self._thread.read(lambda: copy.deepcopy(self._claim.status))


class SimulatedPod:
    """A pod with one container. `SimulatedNode.run_pod` and `create_pod` make it."""

    def __init__(self, thread: NodeThread, node: Node, files: FileTracker, pod: Pod) -> None:
        self._thread, self._node, self._files, self._pod = thread, node, files, pod

    def __repr__(self) -> str:
        return f"<SimulatedPod {self.name}: {self.phase}>"

    @property
    def name(self) -> str:
        return self._pod.name

    @property
    def phase(self) -> str:
        """Pending, Running, Succeeded or Failed."""
        return self._pod.phase

    @property
    def _config(self) -> ContainerConfig:
        if not self._pod.given:
            raise ValueError(f"the container of {self.name} has never started, so it has nothing; call start()")
        return self._pod.main

    @property
    def env(self) -> dict[str, str]:
        """The variables that the container got at its latest start."""
        return dict(self._config.env)

    @property
    def device_nodes(self) -> dict[str, str | None]:
        """Host paths, by their path in the container. None for a node that is made from its numbers alone."""
        return {path: node.host_path for path, node in self._config.device_nodes.items()}

    @property
    def mounts(self) -> dict[str, str]:
        """Host paths, by their path in the container."""
        return {path: mount.host_path for path, mount in self._config.mounts.items()}

    @property
    def read_only_mounts(self) -> dict[str, str]:
        """The entries of `mounts` that the container cannot write to."""
        return {path: mount.host_path for path, mount in self._config.mounts.items() if mount.read_only}

    @property
    def attributes(self) -> dict[str, dict[str, str | int | bool]]:
        """By each device's name in its claim, the attributes in the container's metadata files."""
        files = [self._node.path(file) for path, file in self.mounts.items() if path.startswith(CONTAINER_FOLDER)]
        newest = self._thread.read(lambda: [json.loads(file.read_text().partition("\n")[0]) for file in files])
        devices = (device for each in newest for request in each["requests"] for device in request["devices"])
        return {
            device["name"]: {name: value for name, typed in device["attributes"].items() for value in typed.values()}
            for device in devices
        }

    @property
    def health(self) -> dict[str, str]:
        """Healthy, Unhealthy or Unknown for each of its devices, as the pod's status would say."""
        if not self._node.kubelet.release.has(HEALTH):
            raise ValueError(f"a pod shows health only with the gate {HEALTH}; give a node of 1.34 or later `gates`")
        if not self._pod.pids:
            raise ValueError(f"{self.name} is not running, so its status shows no health")
        return self._thread.read(self._health)

    def _health(self) -> dict[str, str]:
        found: dict[str, str] = {name: health.status for name, health in self._node.health(self._pod).items()}
        for resource, ids in self._config.device_ids.items():
            healthy = self._node.healthy(resource)
            found |= {id: "Healthy" if id in healthy else "Unhealthy" for id in ids}
        return found

    @property
    def evicted(self) -> bool:
        """True if the agent or a device's taint has evicted the pod. It keeps running until `delete`."""
        return self._thread.read(lambda: self._node.evicted(self._pod))

    def start(self) -> None:
        """Make one attempt to bind the pod, if its devices have binding conditions, and start it. Raises PodFailure."""
        __tracebackhide__ = True
        self._thread.act(self._start)

    async def _start(self) -> None:
        with self._thread.loop.skipping(STUCK_SECONDS):  # The hook that the scheduler waits for may sleep for minutes.
            await self._node.bind_pod(self._pod)
        await self._node.sync_pod(self._pod)
        self._files.mounted.update(self.mounts.values())

    def restart_container(self) -> None:
        """The container exits, and the kubelet starts it again. Raises PodFailure."""
        __tracebackhide__ = True
        if not self._pod.pids:
            raise ValueError(f"{self.name} is not running, so it has no container to restart; call start()")
        self._thread.act(lambda: self._node.restart_container(self._pod))

    def delete(self) -> None:
        """Stop the pod, and wait for the agent to release its devices. Raises PodFailure if an unprepare fails."""
        __tracebackhide__ = True
        self._thread.act(self._delete)

    async def _delete(self) -> None:
        pod, node = self._pod, self._node
        grants = pod.main.device_ids.items() if pod.given else ()
        slots = {(resource, id) for resource, ids in grants for id in ids}
        await node.delete_pod(pod)
        # The Device Plugin API has no call for release, so the agent needs time to notice that the pod has gone.
        ours = [
            r
            for r in held_records(node)
            if not r.dra.claim and any((r.device_plugin.resource, slot) in slots for slot in r.slots)
        ]
        with contextlib.suppress(TimeoutError):
            await until(lambda: set(ours).isdisjoint(held_records(node)), RELEASE_SECONDS)

    def force_delete(self) -> None:
        """Remove the pod from the cluster, which frees its devices. Its container runs on until `delete`."""
        self._thread.read(lambda: self._node.force_delete_pod(self._pod))
