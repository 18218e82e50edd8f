"""devlet as its users run it: a DaemonSet from `devlet manifests` or the chart. It needs `load_image` first."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from dev.harness.api import ApiError, Object
from dev.harness.cluster import Cluster
from dev.harness.image import AGENT_IMAGE, CHECKOUT
from dev.harness.script import Argument, tool
from dev.harness.waiting import wait_for

CHART = CHECKOUT / "chart/devlet"


class Install:
    """`name` is that of the DaemonSet, the ConfigMap and the service account, and here also of their namespace."""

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

    def install_chart(self, config: Path, *arguments: Argument) -> None:
        helm: list[Argument] = [tool("kubernetes-helm") / "helm", "--namespace", self.name]
        self._removal = [*helm, "uninstall", "--ignore-not-found", "--wait", self.name]
        values = ["--set", f"image={AGENT_IMAGE}", "--set-file", f"config={config}", *arguments]
        self._cluster.node.run(*helm, "install", "--create-namespace", self.name, CHART, *values)

    def remove(self) -> None:
        """The way it came, and until its pods have gone. It is no error if that has been done."""
        removal, self._removal = self._removal, ()
        if removal:
            self._cluster.node.run(*removal, timeout=120)
        wait_for(f"the pods of {self.name} to go", lambda: not self.pods(), explain=self.describe)

    def kubectl(self, *arguments: Argument) -> str:
        return self._cluster.node.run("kubectl", "--namespace", self.name, *arguments)

    def pods(self) -> list[Object]:
        return self._cluster.api.find("Pod", self.name, labels=f"app.kubernetes.io/instance={self.name}")

    def wait_ready(self) -> Object:
        """Until the node that runs the pods has one agent pod, which is ready. Returns that pod."""

        def ready() -> Object | None:
            pods = [pod for pod in self.pods() if pod["spec"].get("nodeName") == self._cluster.worker]
            conditions = [(each["type"], each["status"]) for pod in pods for each in pod["status"]["conditions"]]
            return pods[0] if len(pods) == 1 and ("Ready", "True") in conditions else None

        timeout = self._cluster.timeout + 70
        return wait_for(f"the agent of {self.name} to be ready", ready, timeout=timeout, explain=self.describe)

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
