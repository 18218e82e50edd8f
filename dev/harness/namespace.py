"""A Kubernetes namespace and its pods."""

from collections.abc import Callable
from typing import TypeVar

from dev.harness.api import Object
from dev.harness.cluster import Cluster
from dev.harness.waiting import wait_for

T = TypeVar("T")


class Namespace:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.name = name
        self._cluster = cluster
        self._api = cluster.api
        # Pods are refused until this account exists, and the controller takes its time.
        self.apply({"kind": "Namespace", "metadata": {"name": name}})
        self.apply({"kind": "ServiceAccount", "metadata": {"name": "default"}})

    def apply(self, *bodies: Object) -> None:
        for body in bodies:
            self._api.apply(body, self.name)

    def get(self, kind: str, name: str) -> Object:
        found = self._api.get(kind, name, self.name)
        assert found, f"there is no {kind} {self.name}/{name}"
        return found

    def wait_for(self, what: str, probe: Callable[[], T | None], timeout: float | None = None) -> T:
        """Like `harness.wait_for`, with the pods, their events and the agents' logs in the failure."""
        __tracebackhide__ = True
        return wait_for(what, probe, timeout=timeout or self._cluster.timeout, explain=self.describe)

    def wait_phase(self, pod: str, phase: str) -> Object:
        def reached() -> Object | None:
            found = self.get("Pod", pod)
            now = found["status"]["phase"]
            assert now == phase or now not in ("Failed", "Succeeded"), f"pod {pod} has ended\n{self.describe()}"
            return found if now == phase else None

        return self.wait_for(f"pod {pod} to be {phase}", reached)

    def run(self, *pods: Object) -> None:
        """Create the pods, and wait until all are running."""
        self.apply(*pods)
        for pod in pods:
            self.wait_phase(pod["metadata"]["name"], "Running")

    def allocated(self, claim: str) -> list[Object]:
        """The scheduler's results for the claim, which are none while it waits."""
        allocation = self.get("ResourceClaim", claim).get("status", {}).get("allocation")
        return list(allocation["devices"]["results"]) if allocation else []

    def allow_admin_access(self) -> None:
        # Kubernetes 1.33 uses the first of these labels, and later releases use the second.
        labels = {f"resource.{domain}/admin-access": "true" for domain in ("k8s.io", "kubernetes.io")}
        self.apply({"kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})

    def container(self, pod: str) -> Object:
        """The status of the pod's first container."""
        return dict(self.get("Pod", pod)["status"]["containerStatuses"][0])

    def container_id(self, pod: str) -> str:
        """The runtime's ID of the pod's first container."""
        return str(self.container(pod)["containerID"].removeprefix("containerd://"))

    def kill_container(self, pod: str) -> None:
        """Kill the pod's first container through the runtime.

        Do not end a container with `exec`. The command would race with the container's end, which kills it too.
        """
        self._cluster.node.run("ctr", "-n", "k8s.io", "tasks", "kill", "--signal", "SIGKILL", self.container_id(pod))

    def restart_containers(self, *pods: str) -> None:
        """Kill each pod's first container, and wait until the kubelet has started all of them again."""
        before = {pod: self.container(pod)["restartCount"] for pod in pods}
        for pod in pods:
            self.kill_container(pod)

        def runs_again(pod: str) -> bool:
            now = self.container(pod)
            return now["restartCount"] > before[pod] and "running" in now["state"]

        self.wait_for(f"the restart of {', '.join(pods)}", lambda: all(map(runs_again, pods)))

    def logs(self, pod: str) -> str:
        return self._api.request("GET", f"/api/v1/namespaces/{self.name}/pods/{pod}/log")

    def exec(self, pod: str, script: str) -> str:
        """What a shell script prints in the pod's first container. Raises if any of its commands fails."""
        return self._cluster.node.run("kubectl", "exec", "-n", self.name, pod, "--", "sh", "-ec", script).strip()

    def env(self, pod: str) -> dict[str, str]:
        """The variables that the container was started with."""
        return dict(entry.split("=", 1) for entry in self.exec(pod, "cat /proc/1/environ").split("\0") if entry)

    def events(self, pod: str) -> list[str]:
        found = self._api.find("Event", self.name, fields=f"involvedObject.kind=Pod,involvedObject.name={pod}")
        return [f"{event['reason']}: {event['message']}" for event in found]

    def wait_event(self, pod: str, reason: str) -> str:
        return self.wait_for(
            f"the event {reason} on pod {pod}",
            lambda: next((event for event in self.events(pod) if event.startswith(f"{reason}:")), None),
        )

    def pods(self) -> list[str]:
        return [pod["metadata"]["name"] for pod in self._api.find("Pod", self.name)]

    def delete(self, *pods: str, force: bool = False) -> None:
        """Delete the pods and wait until they are gone, which without `force` is after their claims' unprepare."""
        for pod in pods:
            self._api.delete("Pod", pod, self.name, force=force)
        self.wait_for(f"the end of {', '.join(pods)}", lambda: set(pods).isdisjoint(self.pods()))

    def describe(self) -> str:
        lines = []
        for pod in self._api.find("Pod", self.name):
            name, status = pod["metadata"]["name"], pod["status"]
            lines.append(f"pod {self.name}/{name}: {status['phase']} {status.get('message', '')}".rstrip())
            lines += [f"  {each['name']}: {each['state']}" for each in status.get("containerStatuses", [])]
            lines += [f"  {event}" for event in self.events(name)]
        return "\n".join([*lines, self._cluster.describe_agents()])
