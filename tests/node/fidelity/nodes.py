"""The two kinds of node on which a scenario runs.

`Simulated` and `Real` have the same methods, so that a scenario cannot tell which of them it has.
"""

import asyncio
import functools
import os

import pytest

from dev import harness
from dev.harness.api import ApiError
from devlet.sim import Container, PodFailure, Request
from tests.node.fidelity.plugin import DEVICES

# A real container runs this to print its variables, device nodes and mounts. Each mounted file holds its host path.
REPORT = """
env | sed -n 's/^PROBE_/env PROBE_/p' | tr = ' '
for node in /dev/probe/*; do test -c $node && stat -c 'node %n %t:%T' $node; done
while read -r _ path _ options _; do
  case $path in /probe/*) echo mount $path $(cat $path) ${options%%,*};; esac
done < /proc/mounts
echo end
"""


class Simulated:
    def __init__(self, node, names):
        self._node, self._names = node, names
        self._claims, self._pods = {}, {}
        self.has_gate = node.api.release.has

    async def begin(self):
        node, names = self._node, self._names
        await node.until(lambda: node.healthy(names.resource) and node.published(names.by_claim))

    async def claim(self, name, requests, parameters):
        driver = self._names.by_claim
        asked = [
            Request(driver, name=key, attributes={"id": id}, parameters=parameters) for key, id in requests.items()
        ]
        self._claims[name] = self._node.claim(*asked, name=name, namespace=self._names.scope)
        return self._claims[name].uid

    def _container(self, spec):
        uses = [use.partition("/") for use in spec.claims]
        claims = [(self._claims[name], request) if request else self._claims[name] for name, _, request in uses]
        return Container(spec.name, {self._names.resource: spec.limit} if spec.limit else {}, claims)

    async def run(self, pod, specs):
        self._pods[pod] = self._node.create_pod(
            pod,
            namespace=self._names.scope,
            containers=[self._container(spec) for spec in specs if not spec.init],
            init_containers=[self._container(spec) for spec in specs if spec.init],
            token_volume=False,
        )
        await self._node.sync_pod(self._pods[pod])

    async def fail_to_run(self, pod, specs):
        with pytest.raises(PodFailure) as failure:
            await self.run(pod, specs)
        return failure.value.reason

    async def given(self, pod, container):
        given = self._pods[pod].given[container]
        return {
            "env": given.env,
            "node": {path: node.host_path for path, node in given.device_nodes.items()},
            "mount": {path: f"{m.host_path} {'ro' if m.read_only else 'rw'}" for path, m in given.mounts.items()},
        }

    async def restart_container(self, pod):
        await self._node.restart_container(self._pods[pod])

    async def delete(self, pod):
        await self._node.delete_pod(self._pods[pod])

    async def force_delete(self, pod):
        self._node.force_delete_pod(self._pods[pod])
        await self.delete(pod)

    async def restart_kubelet(self):
        await self._node.restart_kubelet()


def threaded(method):
    """Run a method on a thread, because the harness blocks and the scenarios run side by side."""
    return functools.wraps(method)(lambda *arguments: asyncio.to_thread(method, *arguments))


class Real:
    def __init__(self, cluster, names):
        self._cluster, self._names = cluster, names
        self.has_gate = cluster.has_gate
        self.namespace = harness.Namespace(cluster, names.scope)
        self.namespace.apply(harness.device_class(names.by_claim))

    @threaded
    def begin(self):
        self._cluster.wait_allocatable(self._names.resource, len(DEVICES))
        self.namespace.wait_for("the slices", lambda: self._cluster.devices(self._names.by_claim))

    @threaded
    def claim(self, name, requests, parameters):
        driver = self._names.by_claim
        selector = f"device.attributes['{driver}'].id == "
        asked = [harness.request(key, driver, cel=selector + repr(id)) for key, id in requests.items()]
        self.namespace.apply(harness.claim(name, driver, requests=asked, parameters=parameters))
        return self.namespace.get("ResourceClaim", name)["metadata"]["uid"]

    def _container(self, spec):
        resources = {
            "limits": {self._names.resource: spec.limit} if spec.limit else {},
            "claims": [dict(zip(("name", "request"), use.split("/"), strict=False)) for use in spec.claims],
        }
        script = REPORT if spec.init else f"trap 'exit 0' TERM\n{REPORT}sleep 2147483647 & wait"
        return {"name": spec.name, "image": harness.IMAGE, "command": ["sh", "-c", script], "resources": resources}

    def _pod(self, name, specs):
        return harness.pod(
            name,
            claims=sorted({use.partition("/")[0] for spec in specs for use in spec.claims}),
            containers=[self._container(spec) for spec in specs if not spec.init],
            initContainers=[self._container(spec) for spec in specs if spec.init],
            restartPolicy="Always",
        )

    @threaded
    def run(self, pod, specs):
        self.namespace.run(self._pod(pod, specs))

    @threaded
    def fail_to_run(self, pod, specs):
        self.namespace.apply(self._pod(pod, specs))
        event = self.namespace.wait_for(
            "the failure", lambda: next((event for event in self.namespace.events(pod) if "broken" in event), None)
        )
        return event.partition(":")[0]

    @threaded
    def given(self, pod, container):
        def report():
            url = f"/api/v1/namespaces/{self.namespace.name}/pods/{pod}/log"
            try:
                lines = self._cluster.api.request("GET", url, container=container).splitlines()
            except ApiError as error:
                if error.status in (400, 404):  # not started yet
                    return None
                raise
            return lines if lines[-1:] == ["end"] else None

        numbers = {path: os.stat(path).st_rdev for path in DEVICES.values()}
        paths = {f"{os.major(number):x}:{os.minor(number):x}": path for path, number in numbers.items()}
        given = {"env": {}, "node": {}, "mount": {}}
        for line in self.namespace.wait_for(f"the report of {pod}/{container}", report)[:-1]:
            kind, name, value = line.split(" ", 2)
            given[kind][name] = paths[value] if kind == "node" else value
        return given

    @threaded
    def restart_container(self, pod):
        self.namespace.restart_containers(pod)
        assert self.namespace.container(pod)["restartCount"] == 1

    @threaded
    def delete(self, pod):
        self.namespace.delete(pod)

    @threaded
    def force_delete(self, pod):
        self.namespace.delete(pod, force=True)

    @threaded
    def restart_kubelet(self):
        self._cluster.node.restart("kubelet")
