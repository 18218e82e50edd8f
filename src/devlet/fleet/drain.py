"""Evicts the pods that hold a cordoned device, and waits until the agent has released it.

The evictions are the operator's own requests, so RBAC and disruption budgets apply to them. The node's report only
picks among the pods that the API server has bound to that node. A compromised node therefore cannot have another
node's pod evicted. Like `kubectl drain`, this lists those pods once. A pod that comes later is never evicted: with a
claim that several pods share, each replacement would get the same device and be evicted in turn.
"""

import asyncio
from collections.abc import Callable

from devlet.fleet.agents import items
from devlet.fleet.remote import RemoteDriver
from devlet.kube.api import ApiError, Object, segment
from devlet.kube.reports import Device, Holder, Report
from devlet.model.allocation import DEVICE_PLUGIN
from devlet.model.errors import Failure

_POLL_SECONDS = 1
# `kubectl drain` waits as long before it repeats an eviction that a disruption budget has refused.
_RETRY_SECONDS = 5
# The kubelet writes a change of its device counts to the Node within 10 s (nodeStatusUpdateFrequency). Until then, the
# scheduler would send an evicted pod's replacement to the cordoned device, where it fails. An agent that also serves
# DRA writes the count itself.
_NODE_STATUS_SECONDS = 11


def _name(pod: Object) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _static_uid(pod: Object) -> str | None:
    """The node knows a static pod by another UID than the API server does."""
    annotations: dict[str, str] = pod["metadata"].get("annotations") or {}
    return annotations.get("kubernetes.io/config.mirror")


class Drain:
    def __init__(self, driver: RemoteDriver, device: str, say: Callable[[str], None]) -> None:
        """`say` gets each line of progress once. The lines have text from the node."""
        self._driver, self._id, self._say = driver, device, say
        self._pods: dict[str, Object] = {}
        self._evicted: set[str] = set()
        self._refusals: dict[str, tuple[float, str]] = {}
        """By pod UID, when to try again, and what the API server said."""
        self._began = asyncio.get_running_loop().time()
        self._obstacles = ["the node's pods have not been listed"]

    async def run(self, seconds: float) -> None:
        """The device must be cordoned already. Raises `Failure` if it is not released in time."""
        try:
            async with asyncio.timeout(seconds):
                pods = await items(
                    self._driver.client, "/api/v1/pods", fieldSelector=f"spec.nodeName={self._driver.node}"
                )
                self._pods = {_static_uid(pod) or pod["metadata"]["uid"]: pod for pod in pods}
                while await self._step():
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            why = "; ".join(self._obstacles)
            raise Failure(f"{self._id} is not released after {seconds:g} s, and stays cordoned: {why:.2000}") from None

    async def _step(self) -> bool:
        """Evict what can be evicted. Returns False once the device is released."""
        try:
            obstacles = await self._evict_holders(await self._driver.report())
        except ApiError as error:
            if not error.is_outage:
                raise
            obstacles = [str(error)]
        for obstacle in obstacles:
            if obstacle not in self._obstacles:
                self._say(f"waiting: {obstacle}")
        self._obstacles = obstacles
        return bool(obstacles)

    async def _evict_holders(self, report: Report) -> list[str]:
        """Returns what the release still waits for."""
        driver = next((each for each in report.drivers if each.name == self._driver.name), None)
        if report.stopped or (driver and not driver.serving):
            return [f"{self._driver.name} is not running on the node"]
        device = next((each for each in driver.devices if each.id == self._id), None) if driver else None
        if device is None:
            return ["the node's report does not have the device"]
        if not self._has_this_cordon(device):
            raise Failure(f"{self._id} has been uncordoned in the meantime, so the drain has stopped")
        # Another entry of the config may offer the same hardware. Its device then shows this cordon too.
        same = [(entry, each) for entry in report.drivers for each in entry.devices if self._has_this_cordon(each)]
        is_early = asyncio.get_running_loop().time() < self._began + _NODE_STATUS_SECONDS
        if is_early and any(each.holders and entry.apis == [DEVICE_PLUGIN] for entry, each in same):
            return ["the kubelet needs up to 10 s to tell the scheduler of the cordon"]
        held = [(each, holder) for _, each in same for holder in each.holders]
        obstacles = [text for each, holder in held for text in await self._evict_pods(each, holder)]
        if device.held_elsewhere and not obstacles:
            return [f"{device.held_elsewhere}; if that is another installation's device, drain it too"]
        return obstacles

    def _has_this_cordon(self, device: Device) -> bool:
        return any((each.driver, each.device) == (self._driver.name, self._id) for each in device.cordons)

    async def _evict_pods(self, device: Device, holder: Holder) -> list[str]:
        if holder.state == "releasing":
            return [device.reason if device.state == "out-of-service" and device.reason else "the release is running"]
        obstacles = []
        for named in holder.pods:
            if pod := self._pods.get(named.uid or ""):
                obstacles.append(await self._evict(pod))
            else:
                name = f"{named.namespace}/{named.name}" if named.name else named.uid
                joined = f"; if it has joined claim {holder.claim} since, scale its workload down" * bool(holder.claim)
                obstacles.append(f"pod {name} is not evicted, as it was not on the node when the drain began{joined}")
        return obstacles or ["the node does not know the holder's pod yet"]

    async def _evict(self, pod: Object) -> str:
        metadata, now = pod["metadata"], asyncio.get_running_loop().time()
        uid, stopping = metadata["uid"], f"pod {_name(pod)} has not let go of the device"
        if _static_uid(pod):
            return f"pod {_name(pod)} is a static pod; remove its file from the node"
        if uid in self._evicted or metadata.get("deletionTimestamp"):
            return stopping
        if uid in self._refusals and now < self._refusals[uid][0]:
            return self._refusals[uid][1]
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": metadata["namespace"], "name": metadata["name"]},
            # A StatefulSet's next pod has the same name, and may be on another node.
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        path = f"/api/v1/namespaces/{segment(metadata['namespace'])}/pods/{segment(metadata['name'])}/eviction"
        try:
            await self._driver.client.request("POST", path, eviction, repeat_throttled=False)
        except ApiError as error:
            if error.is_outage:  # a disruption budget answers 429, and two for one pod answer 500
                self._refusals[uid] = now + _RETRY_SECONDS, f"pod {_name(pod)} cannot be evicted yet: {error}"
                return self._refusals[uid][1]
            if error.status not in (404, 409):  # these mean that the pod is gone
                raise Failure(f"{self._id} stays cordoned, but pod {_name(pod)} cannot be evicted: {error}") from None
        else:
            alone = "" if metadata.get("ownerReferences") else "; no controller will replace it"
            self._say(f"evicted pod {_name(pod)}{alone}")
        self._evicted.add(uid)
        return stopping
