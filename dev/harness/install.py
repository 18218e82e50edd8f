"""Installs devlet on a test cluster as its users do: as a DaemonSet, from `devlet manifests` or the Helm chart.

The agent's image must already be on the nodes, which `load_image` does.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dev.harness.api import ApiError, Object
from dev.harness.cluster import Cluster
from dev.harness.image import AGENT_IMAGE, CHECKOUT
from dev.harness.script import Argument, tool
from dev.harness.waiting import wait_for
from devlet.deploy.daemonset import MIN_READY_SECONDS

CHART = CHECKOUT / "chart/devlet"


class Install:
    """`name` is the name of the DaemonSet, the ConfigMap, the service account, their namespace and any release."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.name = name
        self._cluster = cluster
        self._removal: Sequence[Argument] = ()

    def manifests_command(self, *arguments: Argument) -> list[str]:
        placement = ["--image", AGENT_IMAGE, "--name", self.name, "--namespace", self.name]
        if (served := self._cluster.api.version_of("DeviceClass").partition("/")[2]) != "v1":
            placement += ["--resource-api", served]
        return [sys.executable, "-m", "devlet", "manifests", *placement, *map(str, arguments)]

    def apply_manifests(self, *arguments: Argument) -> None:
        """`devlet manifests ARGUMENTS | kubectl apply -f -`"""
        printing = shlex.join(self.manifests_command(*arguments))
        pipe = ["bash", "-o", "pipefail", "-c"]
        self._removal = [*pipe, f"{printing} | kubectl delete --ignore-not-found -f -"]
        self._cluster.node.run(*pipe, f"{printing} | kubectl apply -f -")

    def install_chart(self, *arguments: Argument, helm_arguments: Sequence[Argument] = ()) -> None:
        """Installs or upgrades the release, with the values from `devlet manifests --helm-values ARGUMENTS`."""
        with tempfile.NamedTemporaryFile(suffix=".yaml") as values:
            subprocess.run(self.manifests_command("--helm-values", *arguments), stdout=values, check=True)
            self.helm_upgrade(CHART, "--values", values.name, *helm_arguments)

    def helm_upgrade(self, chart: Path, *arguments: Argument) -> None:
        helm: list[Argument] = [tool("kubernetes-helm") / "helm", "--namespace", self.name]
        self._removal = [*helm, "uninstall", "--ignore-not-found", "--wait", self.name]
        self._cluster.node.run(*helm, "upgrade", "--install", "--create-namespace", self.name, chart, *arguments)

    def helm_rollback(self) -> None:
        self._cluster.node.run(tool("kubernetes-helm") / "helm", "--namespace", self.name, "rollback", self.name)

    def edit_config_map(self, text: str) -> None:
        """Replaces the config as `kubectl edit` would, unchecked, and has the kubelets deliver it at once."""
        self.kubectl("patch", "configmap", self.name, "--patch", json.dumps({"data": {"devlet.yaml": text}}))
        self.kubectl("annotate", "pod", "--all", "--overwrite", f"edited={uuid.uuid4()}")

    def remove(self) -> None:
        """Uninstalls with the tool that installed, and waits for the pods to go. Calling it twice is harmless."""
        removal, self._removal = self._removal, ()
        if removal:
            self._cluster.node.run(*removal, timeout=120)
        wait_for(f"the pods of {self.name} to go", lambda: not self.pods(), explain=self.describe)

    def kubectl(self, *arguments: Argument) -> str:
        return self._cluster.node.run("kubectl", "--namespace", self.name, *arguments)

    def pods(self) -> list[Object]:
        return self._cluster.api.find("Pod", self.name, labels=f"app.kubernetes.io/instance={self.name}")

    def wait_ready(self) -> Object:
        """Waits until the worker node has exactly one agent pod and it is ready. Returns that pod."""

        def ready() -> Object | None:
            pods = [pod for pod in self.pods() if pod["spec"].get("nodeName") == self._cluster.worker]
            conditions = [(each["type"], each["status"]) for pod in pods for each in pod["status"]["conditions"]]
            return pods[0] if len(pods) == 1 and ("Ready", "True") in conditions else None

        timeout = self._cluster.timeout + 70
        return wait_for(f"the agent of {self.name} to be ready", ready, timeout=timeout, explain=self.describe)

    def wait_rolled_out(self) -> list[Object]:
        """Waits until every node has only a ready pod of the DaemonSet's present template. Returns those pods."""
        timeout = self._cluster.timeout + 70

        def done() -> list[Object] | None:
            found = self._cluster.api.get("DaemonSet", self.name, self.name)
            if not found or (status := found["status"]).get("observedGeneration") != found["metadata"]["generation"]:
                return None
            pods, counts = self.pods(), ("desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable")
            return pods if {status.get(key) for key in counts} == {len(pods)} else None

        return wait_for(f"the rollout of {self.name}", done, timeout=timeout, explain=self.describe)

    def wait_updatable(self) -> Object:
        """Like `wait_ready`, but also waits until the pod has been ready for today's `minReadySeconds`.

        An earlier update can stall. The DaemonSet controller keeps only the earliest of its timers, so the old pod's
        timer replaces the new pod's. It then sets no other, as it counts only the oldest pod of each node
        (updateDaemonSetStatus in pkg/controller/daemon).
        """
        pod = self.wait_ready()
        (since,) = (each["lastTransitionTime"] for each in pod["status"]["conditions"] if each["type"] == "Ready")
        available = datetime.fromisoformat(since) + timedelta(seconds=MIN_READY_SECONDS + 1)
        wait_for(f"the agent of {self.name} to be available", lambda: datetime.now(UTC) > available)
        return pod

    def wait_rollout_stopped(self, earlier: Sequence[Object]) -> Object:
        """Waits until a pod that is not among `earlier` has failed to take over, and returns that pod."""
        known = {pod["metadata"]["uid"] for pod in earlier}

        def failed() -> Object | None:
            new = (pod for pod in self.pods() if pod["metadata"]["uid"] not in known)
            return next((pod for pod in new if "giving the driver back" in self.log(pod)), None)

        return wait_for(f"a new agent of {self.name} to fail", failed, explain=self.describe)

    def node_events(self, reason: str) -> list[str]:
        """The messages of the events that any agent has sent about its node."""
        return [event["message"] for event in self._cluster.api.find("Event", "default", fields=f"reason={reason}")]

    def log(self, pod: Object) -> str:
        try:
            return self._cluster.api.request(
                "GET", f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}/log"
            )
        except ApiError as error:
            return str(error)

    def describe(self) -> str:
        lines = [f"{event['reason']}: {event['message']}" for event in self._cluster.api.find("Event", self.name)]
        for pod in self.pods():
            lines += [f"the log of {pod['metadata']['name']} ends:", *self.log(pod).splitlines()[-40:]]
        return "\n  ".join([f"install {self.name}:", *lines])
