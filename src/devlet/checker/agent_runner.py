"""The program that `devlet check` starts for a devlet driver: the real agent, with its hooks observed.

Some rules need more than a kubelet can see or ask for. So this program writes the agent's status to one file, and reads
from another whether to call a hook twice or skip it. Both files are in the simulated node's folder. The status file is
always replaced whole, so the checker never reads half of it.
"""

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from devlet.agent.agent import Agent, run_until_signalled
from devlet.agent.monitoring import logs
from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET, Options
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.core.hooks import Hooks
from devlet.core.timing import Timing
from devlet.model.errors import ConfigError, NotYet, Rejected, explain
from devlet.platform.files import ensure_content

STATUS_FILE = "agent-status.json"
HOOK_MODE_FILE = "hook-mode"

# The simulated kubelet starts and ends pods at once, so these waits can be short. Waits that affect hooks are kept.
_TIMING = Timing(kubelet_settle=0.4, start_grace=0.3, holder_poll=0.05, health_resend=0.3)
# devlet retries a hook that raises, so a single error does not fail a rule.
_ERRORS_IN_A_ROW = 4
_DISCOVER_SECONDS = 5


HookMode = Literal["", "prepare-twice", "release-twice", "release-alone"]
"""How to call the driver's hooks. With "release-alone", prepare is skipped. The empty mode is the normal one."""


class AgentArguments(msgspec.Struct):
    """This program's one argument, as JSON."""

    driver: str | None
    config: str | None
    root: str
    """The folder that holds the simulated node's files."""
    node_name: str
    kubeconfig: str
    confined: bool
    """Whether a mount namespace shows those files at their usual paths."""


class AgentStatus(msgspec.Struct):
    unready: list[str] = msgspec.field(default_factory=lambda: ["the agent is starting"])
    held: int = 0
    """How many allocations are not yet released."""
    running_hooks: int = 0
    """How many calls of prepare and release have not returned."""
    ids: dict[str, list[str]] = {}
    """The device IDs of each driver."""
    hooks: list[str] = []
    """Which of prepare and release the drivers have."""
    failure: str = ""
    """If set, it fails whichever rule is being tested."""
    config_error: str = ""


def _for_any_namespace(entry: Entry) -> Entry:
    """Lift `allowedNamespaces`, which would shut out the checker's pods. A resource that nobody may use stays so."""
    lists = {key: ("*",) if listed else () for key, listed in entry.allowed_namespaces.by_resource.items()}
    return replace(entry, allowed_namespaces=replace(entry.allowed_namespaces, by_resource=lists))


class AgentObserver:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.status = AgentStatus()

    def write(self) -> None:
        ensure_content(self._root / STATUS_FILE, msgspec.json.encode(self.status))

    def wrap(self, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        errors = 0

        @functools.wraps(hook)
        async def wrapped(*arguments: Any) -> Any:
            nonlocal errors
            mode = (self._root / HOOK_MODE_FILE).read_text()
            if (mode, name) == ("release-alone", "prepare"):
                return None
            self.status.running_hooks += 1
            try:
                result = await Hooks().call(hook, *arguments)
                if mode == f"{name}-twice":
                    result = await self._call_again(name, hook, arguments, result)
            except Exception as error:
                errors += not isinstance(error, NotYet | Rejected)
                if errors >= _ERRORS_IN_A_ROW or (name == "release" and isinstance(error, Rejected)):
                    self.status.failure = f"its {name} hook keeps raising {explain(error)}"
                raise
            finally:
                self.status.running_hooks -= 1
            errors = 0
            return result

        return wrapped

    async def _call_again(self, name: str, hook: Callable[..., Any], arguments: tuple[Any, ...], first: Any) -> Any:
        while True:
            try:
                return await Hooks().call(hook, *arguments)
            except NotYet:
                await asyncio.sleep(0.1)
            except Exception as error:
                self.status.failure = f"called a second time, its {name} hook raised {explain(error)}"
                self.write()
                return first

    async def report_status(self, agent: Agent) -> None:
        discovered_at = time.monotonic()
        while True:
            cores = {r.entry.name: r.runtime.core for r in agent.supervisors if r.runtime and r.runtime.core}
            self.status.unready = agent.unready()
            self.status.held = sum(len(core.ledger.records) for core in cores.values())
            self.status.ids = {name: sorted(core.inventory.snapshot.devices) for name, core in cores.items()}
            errors = [r.runtime.inventory.error for r in agent.supervisors if r.runtime and r.runtime.inventory.error]
            if not errors:
                discovered_at = time.monotonic()
            elif time.monotonic() - discovered_at > _DISCOVER_SECONDS:
                self.status.failure = f"its discover keeps failing: {errors[0]}"
            self.write()
            await asyncio.sleep(0.03)

    async def serve(self, arguments: AgentArguments) -> None:
        entries = Source(arguments.driver, Path(arguments.config) if arguments.config else None).load()
        classes = {entry.driver: entry.traits.hooks & {"prepare", "release"} for entry in entries}
        hooks = [(c, name, getattr(c, name)) for c, names in classes.items() for name in sorted(names)]
        for driver, name, hook in hooks:
            setattr(driver, name, self.wrap(name, hook))
        self.status.hooks = sorted({name for _, name, _ in hooks})
        prefix = "" if arguments.confined else arguments.root
        options = Options(
            node_name=arguments.node_name,
            kubeconfig=arguments.kubeconfig,
            kubelet_dir=prefix + KUBELET_DIR,
            device_plugin_dir=prefix + DEVICE_PLUGIN_DIR,
            cdi_dir=prefix + CDI_DIR,
            nri_socket=prefix + NRI_SOCKET,
            timing=_TIMING,
        )
        agent = Agent([_for_any_namespace(entry) for entry in entries], options)
        reporting = asyncio.create_task(self.report_status(agent))
        try:
            await run_until_signalled(agent.run)
        finally:
            reporting.cancel()


def main(arguments: AgentArguments) -> None:
    logs.configure("info", as_json=False)
    observer = AgentObserver(Path(arguments.root))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(observer.serve(arguments))
    except ConfigError as error:
        observer.status.config_error = str(error)
        observer.write()
        sys.exit(2)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=AgentArguments))
