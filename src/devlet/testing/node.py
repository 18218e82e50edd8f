"""`SimulatedNode`, the public object with which a driver's author tests a driver.

It wraps the simulator's async `Node` in blocking calls. The node runs on a thread of its own, with the agent's real
timings on a clock that skips. Each call checks its arguments, and returns only when the agent has finished reacting,
so a test needs no sleeps. When the test ends, the node deletes its pods and reports what the driver left behind.
"""

import contextlib
import copy
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from devlet.config import entry_for
from devlet.config.entry import Entry
from devlet.config.importing import import_driver, with_preset
from devlet.config.source import Source
from devlet.core.timing import Timing
from devlet.model.driver import Driver
from devlet.model.schema import Invalid
from devlet.sim import Unschedulable
from devlet.sim.node import Node
from devlet.sim.objects import PodFailure, Request
from devlet.sim.release import Release
from devlet.sim.waiting import until
from devlet.testing import arguments, clock
from devlet.testing.leaks import FileTracker
from devlet.testing.thread import SETTLE_SECONDS, NodeThread
from devlet.testing.workloads import SimulatedClaim, SimulatedPod, held_records

T = TypeVar("T")

# The leak check waits this long for releases. It covers the agent's slowest retry and its sweep for ended pods.
_LAST_RELEASE_SECONDS = 130
# A real kubelet lists no pods for about this long after a restart.
_BLANK_SECONDS = 1


def _memory_folder() -> str | None:
    """Where to put the simulated host. On a disk, the agent's fsync calls would take much of a test's time."""
    return "/dev/shm" if "TMPDIR" not in os.environ and os.access("/dev/shm", os.W_OK) else None


class SimulatedNode:
    """A Kubernetes node with its cluster, for a `with` block. Leaving the block raises AssertionError for a leak.

    Every call returns when the node has finished reacting. Any waits on the way are skipped.
    """

    def __init__(
        self,
        release: str = "1.34.3",
        *,
        gates: Mapping[str, bool] | bool | None = None,
        dra: bool = True,
        nri: bool = False,
        labels: Mapping[str, str] | None = None,
        check_leaks: bool = True,
    ) -> None:
        Release.parse(release, gates)  # refuses a wrong release here, and not when the block is entered
        self._make = partial(Node, version=release, gates=gates, dra=dra, nri=nri, labels=labels)
        self._check_leaks = check_leaks
        self._entries: list[Entry] = []
        self._source: Source | None = None
        self._pods: list[SimulatedPod] = []
        self._written: set[Path] = set()
        self._stack = contextlib.ExitStack()
        self._started: tuple[NodeThread, Node] | None = None

    def __enter__(self) -> Self:
        if self._started:
            raise ValueError("a SimulatedNode starts once, and the fixture's has started already; make another")
        clock.share_with_devlet()
        with contextlib.ExitStack() as stack:
            folder = Path(tempfile.mkdtemp(prefix="devlet-node-", dir=_memory_folder())).resolve()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            self._files, node = FileTracker(folder), self._make(folder)
            thread = stack.enter_context(contextlib.closing(NodeThread(self._files)))
            # The hook that holds a container until its devices are attached is a process, and waits in real time.
            node.sandboxes.gate_seconds, node.sandboxes.around_gate = 1, thread.loop.working
            thread.run(node.__aenter__)
            stack.callback(thread.run, node.__aexit__)
            self._started, self._stack = (thread, node), stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        __tracebackhide__ = True
        with self._stack:
            if failure is None and (leaks := self._find_leaks()):
                raise AssertionError(leaks)

    def _close(self) -> None:
        self._stack.close()

    def _require_started(self) -> tuple[NodeThread, Node]:
        if not self._started:
            raise ValueError("the node has not started; write `with SimulatedNode() as node:`")
        return self._started

    @property
    def _thread(self) -> NodeThread:
        return self._require_started()[0]

    @property
    def _node(self) -> Node:
        return self._require_started()[1]

    # The host

    def path(self, host_path: str) -> Path:
        """Where the test can open a path of the simulated host."""
        return self._node.path(arguments.absolute_path(host_path))

    def write(self, host_path: str, text: str = "") -> None:
        """Make a file on the host, with its folders. An empty one stands in for a device node."""
        self._node.machine.write(arguments.absolute_path(host_path), text)
        self._written.add(self.path(host_path))

    def keep(self, pattern: str) -> None:
        """Exempt the host paths that match this glob from the leak check."""
        self._files.kept.append(arguments.absolute_path(pattern).replace("/var/run/", "/run/", 1))

    # The agent

    def start(self, driver: type[Driver[Any]] | str, settings: Any = None) -> None:
        """Run the agent with one driver, a class or a config's `type`, until it is ready.

        `settings` is the driver's settings object, or a mapping of the keys of a config entry.
        """
        __tracebackhide__ = True
        try:
            if isinstance(driver, str):
                found = import_driver(with_preset(driver, settings), Path())
            else:
                found = arguments.driver_class(driver)
        except Invalid as error:
            raise ValueError(f"{driver}: {error}") from None
        self._start([entry_for(found, settings=arguments.settings(found, settings))], None)

    def start_config(self, config: str | os.PathLike[str]) -> None:
        """Run the agent with a config file, until it is ready. It follows edits of the file."""
        __tracebackhide__ = True
        source = Source(config=Path(config).absolute())
        self._start(source.load(), source)

    def _start(self, entries: list[Entry], source: Source | None) -> None:
        __tracebackhide__ = True
        if self._node.agents:
            raise ValueError("the agent is running already; call stop_agent(), or list several drivers in one config")
        for entry in entries:
            arguments.check_servable(entry, self._node, entry.traits.attaches)
        self._entries, self._source = entries, source
        self._thread.act(self._run_agent)

    async def _run_agent(self) -> None:
        clock.share_with_devlet()  # a built-in driver may have been loaded since
        await self._node.launch_agent(self._entries, self._source, timing=Timing())

    def start_agent(self) -> None:
        """Run the agent again as it was last started, with a new instance of each driver."""
        __tracebackhide__ = True
        if not self._entries:
            raise ValueError("no driver has been started yet; call start(YourDriver)")
        self._start(self._source.load() if self._source else self._entries, self._source)

    def stop_agent(self) -> None:
        """Stop the agent in order, as SIGTERM does. Pods keep running."""
        self._require_agent()
        self._thread.act(self._node.stop_agent)

    def crash_agent(self) -> None:
        """End the agent with no orderly stop, and no `stop` hook. Pods keep running."""
        self._require_agent()
        self._thread.act(self._crash)

    async def _crash(self) -> None:
        # A cancelled agent still calls the `stop` hook, which a crashed one could not.
        for driver in self._drivers():
            vars(driver)["stop"] = lambda: None
        await self._node.kill_agent()

    def _require_agent(self) -> None:
        if not self._node.agents:
            raise ValueError(f"the agent is not running; call {'start_agent()' if self._entries else 'start()'}")

    def _drivers(self) -> list[Driver[Any]]:
        return [runtime.driver for agent in self._node.agents for runtime in agent.agent.runtimes]

    @property
    def driver(self) -> Any:
        """The running instance of the driver. If a config has several drivers, it is the first."""
        self._require_agent()
        if not (drivers := self._thread.read(self._drivers)):
            raise ValueError("no driver is running: it cannot start, or no entry's `when` fits this node")
        return drivers[0]

    # What the cluster sees

    def healthy(self, resource: str) -> list[str]:
        """The IDs that the kubelet counts as healthy for a device plugin's resource, including those in use."""
        return self._thread.read(lambda: self._node.healthy(arguments.registered_resource(resource, self._node)))

    def published(self, driver: str | None = None) -> dict[str, dict[str, Any]]:
        """The devices in a driver's ResourceSlices by name, in the shape of `resource.k8s.io/v1`."""
        name = arguments.dra_driver(driver, self._entries, self._node)
        return self._thread.read(lambda: copy.deepcopy(self._node.published(name)))

    def metrics(self, driver: str | None = None) -> dict[str, dict[str, float]]:
        """What a driver's `device_metrics` gives now, by device and name. Raises AssertionError if any is refused."""
        __tracebackhide__ = True
        from devlet.agent.monitoring.device_metrics import call_hook

        self._require_agent()
        runtimes = self._thread.read(lambda: [each for agent in self._node.agents for each in agent.agent.runtimes])
        if len(chosen := [each for each in runtimes if driver in (None, each.driver.name)]) != 1:
            raise ValueError(f"name one of the running drivers: {', '.join(each.driver.name for each in runtimes)}")
        values, problem = self._thread.run(lambda: call_hook(chosen[0]))
        if problem:
            raise AssertionError(f"device_metrics: {problem}")
        return values

    # Claims and pods

    def claim(
        self,
        resource: str | None = None,
        driver: str | None = None,
        count: int = 1,
        selector: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        class_parameters: Mapping[str, Any] | None = None,
        capacity: Mapping[str, str | int] | None = None,
        tolerations: Sequence[Mapping[str, Any]] = (),
        admin: bool = False,
    ) -> SimulatedClaim:
        """Create a claim for devices of `resource`, or of any resource. `selector` is a CEL expression.

        The claim is allocated when its first pod is scheduled.
        """
        __tracebackhide__ = True
        request = Request(
            arguments.dra_driver(driver, self._entries, self._node),
            arguments.unqualified_resource(resource),
            count=arguments.positive_count(count, "count"),
            selector=selector,
            parameters=arguments.json_object(parameters, "parameters"),
            class_parameters=arguments.json_object(class_parameters, "class_parameters"),
            capacity=dict(capacity or {}),
            tolerations=[dict(toleration) for toleration in tolerations],
            admin=admin,
        )
        return SimulatedClaim(self._thread, self._thread.read(lambda: self._node.claim(request)))

    def create_pod(
        self, limits: Mapping[str, int] | None = None, claims: Sequence[SimulatedClaim] = ()
    ) -> SimulatedPod:
        """Schedule a pod without starting it. Raises Unschedulable."""
        __tracebackhide__ = True
        if not isinstance(claims, Sequence) or not all(isinstance(claim, SimulatedClaim) for claim in claims):
            raise ValueError("`claims` takes a list of claims, as in claims=[node.claim()]")
        if any(claim._thread is not self._thread for claim in claims):
            raise ValueError("a claim belongs to the node that made it; make one with this node's claim()")

        def schedule() -> SimulatedPod:
            arguments.check_limits(limits or {}, self._node, [pod._pod for pod in self._pods])
            pod = self._node.create_pod(limits=dict(limits or {}), claims=[claim._claim for claim in claims])
            self._pods.append(SimulatedPod(self._thread, self._node, self._files, pod))
            return self._pods[-1]

        try:
            return self._thread.read(schedule)
        except Unschedulable:
            # A real pod would wait for a device that is withheld after a failed prepare.
            cores = [runtime.core for agent in self._node.agents for runtime in agent.agent.runtimes if runtime.core]
            ends = self._thread.read(lambda: [core.usage.withholding.pauses_end_at() for core in cores])
            if not any(ends):
                raise
        self.advance(max(0, max(ends) - self._thread.loop.time()))
        return self._thread.read(schedule)

    def run_pod(self, limits: Mapping[str, int] | None = None, claims: Sequence[SimulatedClaim] = ()) -> SimulatedPod:
        """Schedule a pod and start it. Raises Unschedulable or PodFailure."""
        __tracebackhide__ = True
        pod = self.create_pod(limits=limits, claims=claims)
        pod.start()
        return pod

    # Outages and time

    def restart_kubelet(self) -> None:
        """Restart the kubelet, which deletes the plugins' sockets and slices. Returns once the agent is back."""

        async def restart() -> None:
            resources = {endpoint.resource for endpoint in self._node.device_plugins.endpoints}
            drivers = {plugin.driver for plugin in self._node.watcher.plugins}
            await self._node.restart_kubelet(_BLANK_SECONDS)
            await until(lambda: all(map(self._node.device_plugins.endpoint, resources)))
            await until(lambda: all(map(self._node.watcher.plugin, drivers)))
            await self._thread.loop.advance(2 * _BLANK_SECONDS)

        self._thread.act(restart)

    def reboot(self) -> None:
        """Cut the power and empty /run, then start the agent and pods that were running. Raises PodFailure."""
        __tracebackhide__ = True
        had_agent, failures = bool(self._node.agents), []
        running = [pod for pod in self._pods if pod._pod.active and pod._pod.pids]
        self._thread.act(self._crash)
        self._thread.act(self._node.reboot)
        if had_agent:
            self.start_agent()
        for pod in running:
            try:
                pod.start()
            except PodFailure as failure:
                failures.append(failure)
        if failures:
            raise failures[0]

    @contextlib.contextmanager
    def api_server_cut_off(self) -> Iterator[None]:
        """Inside this `with` block, every connection from the agent to the API server is reset."""
        self._thread.read(self._node.api.go_down)
        try:
            yield
        finally:
            self._thread.read(self._node.api.come_back)

    def advance(self, seconds: float) -> None:
        """Let that much time pass. Every timer of the agent, the kubelet and async hooks fires in its turn."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"cannot advance the clock by {seconds} seconds; give a finite number, 0 or more")
        self._thread.run(lambda: self._thread.loop.advance(seconds))

    def wait_until(self, condition: Callable[[], T], seconds: float = 120) -> T:
        """Advance the clock until `condition` gives a true value, and return that. Raises TimeoutError."""
        __tracebackhide__ = True
        began = self._thread.loop.time()
        while not (value := condition()):
            if (passed := self._thread.loop.time() - began) > seconds:
                raise TimeoutError(f"the condition is still false after {seconds} s on the node's clock")
            self.advance(max(SETTLE_SECONDS, passed / 10))
        return value

    def _find_leaks(self) -> str:
        """Delete every pod, and describe what stays behind. Returns an empty string if nothing does."""
        if not self._check_leaks or not self._pods:
            return ""
        found = []
        if not self._node.agents and self._entries:
            self.start_agent()
        for pod in self._pods:
            try:
                if not pod._pod.deleted or pod._pod in self._node.kubelet.pods:
                    pod.delete()
            except PodFailure as failure:
                found.append(f"{pod.name} cannot be deleted: {failure}")
        with contextlib.suppress(TimeoutError):
            self._thread.run(lambda: until(lambda: not held_records(self._node), _LAST_RELEASE_SECONDS))
        for record in held_records(self._node):
            cause = record.release_error or "release has not succeeded"
            found.append(f"device {', '.join(record.shares)} is still held for {record.holder}: {cause}")
        found += [
            f"{path} was made for a pod and is still there; remove it in release(), or call keep({path!r})"
            for path in self._files.leaked()
        ]
        specs = (path for path in self._node.cdi_files() if path not in self._written)  # Those are a vendor's.
        found += [f"the CDI file {path.name} is still there" for path in specs]
        return "\n  ".join(["with every pod deleted, the node is not clean:", *found]) if found else ""
