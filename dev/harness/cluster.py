"""A cluster that lasts for one `with` block, and the agents on it."""

import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from dev.harness.agent import Agent
from dev.harness.api import Api, Object
from dev.harness.node import Node
from dev.harness.script import REALNODE, Argument, held
from dev.harness.setups import settings_of
from dev.harness.waiting import TIMEOUT_SECONDS, wait_for


class Cluster:
    def __init__(self, nodes: list[Node], api: Api, logs: Path) -> None:
        self.nodes = nodes
        self.node = nodes[0]
        # `start_guest` changes these two, as the pods then run on an emulated processor.
        self.worker = self.node.name
        self.timeout = TIMEOUT_SECONDS
        self.api = api
        self.logs = logs
        self.agents: list[Agent] = []
        # The node has its own network namespace, so these ports are free.
        self._ports = itertools.count(20000)

    @functools.cached_property
    def minor(self) -> int:
        """34 for Kubernetes 1.34."""
        return int(json.loads(self.api.request("GET", "/version"))["gitVersion"].split(".")[1])

    @functools.cached_property
    def containerd(self) -> str:
        """containerd's release, as in "1.7"."""
        runtime = self.api.find("Node")[0]["status"]["nodeInfo"]["containerRuntimeVersion"]
        return str(re.findall(r"\d+\.\d+", runtime)[0])

    @functools.cached_property
    def _gates(self) -> set[str]:
        metrics = self.api.request("GET", "/metrics")
        return set(re.findall(r'^kubernetes_feature_enabled\{name="(\w+)".* 1$', metrics, re.MULTILINE))

    def has_gate(self, name: str) -> bool:
        """Whether that feature gate is on, by default or by GATES. One that this release does not know is off."""
        return name in self._gates

    def start_agent(
        self,
        *arguments: Argument,
        node: Node | None = None,
        env: Mapping[str, str | None] | None = None,
        wait: bool = True,
    ) -> Agent:
        """`devlet run ARGUMENTS`, with the admin's credentials. In `env`, None unsets a variable."""
        port = next(self._ports)
        agent = Agent(node or self.node, arguments, port=port, log_file=self.logs / f"agent-{port}.log", env=env or {})
        self.agents.append(agent)
        agent.start(wait=wait)
        return agent

    def stop_agents(self) -> None:
        with contextlib.ExitStack() as stack:
            while self.agents:
                agent = self.agents.pop()
                stack.callback(agent.kill)
                stack.callback(agent.terminate)

    def describe_agents(self) -> str:
        return "\n".join(agent.describe() for agent in self.agents)

    def slices(self, driver: str) -> list[Object]:
        return self.api.find("ResourceSlice", fields=f"spec.driver={driver}")

    def devices(self, driver: str) -> dict[str, Object]:
        """The devices in the driver's ResourceSlices, by name."""
        return {device["name"]: device for each in self.slices(driver) for device in each["spec"].get("devices") or ()}

    def allocatable(self, resource: str, node: Node | None = None) -> int:
        found = self.api.get("Node", node.name if node else self.worker)
        return int(found["status"]["allocatable"].get(resource, 0)) if found else 0

    def wait_allocatable(self, resource: str, count: int, node: Node | None = None) -> None:
        wait_for(
            f"{count} of {resource} to be allocatable",
            lambda: self.allocatable(resource, node) == count,
            timeout=self.timeout,
            explain=lambda: f"the node has {self.allocatable(resource, node)}\n{self.describe_agents()}",
        )


@contextlib.contextmanager
def start_cluster(logs: Path, **settings: str) -> Iterator[Cluster]:
    """`settings` go to `realnode` (K8S, SUITE, GATES, NODES, KUBELET_CONFIG, API_FLAGS), and override the environment.

    SETUP in the environment names a set of the first three, from `dev.harness.setups`.

    The agents log to `logs`, and the cluster's own logs are copied there at the end. Raises `Unavailable` on a machine
    that cannot run it.
    """
    state = Path(tempfile.gettempdir(), f"realnode-{os.getpid()}-{os.urandom(4).hex()}")
    setup = settings_of(name) if (name := os.environ.get("SETUP")) else {}
    settings = {**setup, **settings, "REALNODE": str(state), "NODE": "node-1"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(held(REALNODE, settings, logs))
        nodes = []
        for number in range(int({**os.environ, **settings}.get("NODES") or 1)):
            node = stack.enter_context(contextlib.closing(Node(f"node-{number + 1}", state)))
            stack.callback(shutil.copytree, node.logs, logs / node.name, dirs_exist_ok=True)
            nodes.append(node)
        cluster = Cluster(nodes, Api(nodes[0], state), logs)
        stack.callback(cluster.stop_agents)
        yield cluster
