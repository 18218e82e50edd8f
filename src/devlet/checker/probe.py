"""The agent as the checker runs it for a devlet driver: it tells what goes on inside, and repeats hooks on request."""

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from devlet.agent import logs
from devlet.agent.agent import Agent, run_until_signalled
from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR, NRI_SOCKET, Options
from devlet.checker.inside import MODE_FILE, STATE_FILE, Inside, Launch
from devlet.config.entry import Entry
from devlet.config.source import Source
from devlet.core.hooks import Hooks
from devlet.core.timing import Timing
from devlet.model.driver import has_hook
from devlet.model.errors import ConfigError, NotYet, Rejected, explain

# The pretend kubelet starts and ends pods at once. The waits that a driver's hooks can feel keep their length.
_TIMING = Timing(kubelet_settle=0.4, start_grace=0.3, holder_poll=0.05, health_resend=0.3)
# devlet retries a hook that raises, so one error is not yet a verdict.
_ERRORS_IN_A_ROW = 4
_DISCOVER_SECONDS = 5


def _for_any_namespace(entry: Entry) -> Entry:
    """The checker's pods are not in the cluster's namespaces. A resource that is offered to nobody stays so."""
    lists = {key: ("*",) if listed else () for key, listed in entry.allowed_namespaces.by_resource.items()}
    return replace(entry, allowed_namespaces=replace(entry.allowed_namespaces, by_resource=lists))


class Probe:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.inside = Inside()
        self._written = b""

    def write(self) -> None:
        if (data := msgspec.json.encode(self.inside)) != self._written:
            self._written = data
            (self._root / f"{STATE_FILE}.new").write_bytes(data)
            (self._root / f"{STATE_FILE}.new").replace(self._root / STATE_FILE)

    def wrap(self, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        errors = 0

        @functools.wraps(hook)
        async def wrapped(*arguments: Any) -> Any:
            nonlocal errors
            mode = (self._root / MODE_FILE).read_text()
            if (mode, name) == ("release-alone", "prepare"):
                return None
            self.inside.at_work += 1
            try:
                result = await Hooks().call(hook, *arguments)
                if mode == f"{name}-twice":
                    result = await self._again(name, hook, arguments, result)
            except Exception as error:
                errors += not isinstance(error, NotYet | Rejected)
                if errors >= _ERRORS_IN_A_ROW or (name == "release" and isinstance(error, Rejected)):
                    self.inside.broken = f"its {name} hook keeps raising {explain(error)}"
                raise
            finally:
                self.inside.at_work -= 1
            errors = 0
            return result

        return wrapped

    async def _again(self, name: str, hook: Callable[..., Any], arguments: tuple[Any, ...], first: Any) -> Any:
        while True:
            try:
                return await Hooks().call(hook, *arguments)
            except NotYet:
                await asyncio.sleep(0.1)
            except Exception as error:
                self.inside.broken = f"called a second time, its {name} hook raised {explain(error)}"
                self.write()
                return first

    async def follow(self, agent: Agent) -> None:
        sound_at = time.monotonic()
        while True:
            cycles = {r.entry.name: r.owner.lifecycle for r in agent.runners if r.owner and r.owner.lifecycle}
            self.inside.unready = agent.unready()
            self.inside.held = sum(len(cycle.ledger.records) for cycle in cycles.values())
            self.inside.ids = {name: sorted(cycle.inventory.snapshot.devices) for name, cycle in cycles.items()}
            errors = [r.owner.inventory.error for r in agent.runners if r.owner and r.owner.inventory.error]
            if not errors:
                sound_at = time.monotonic()
            elif time.monotonic() - sound_at > _DISCOVER_SECONDS:
                self.inside.broken = f"its discover keeps failing: {errors[0]}"
            self.write()
            await asyncio.sleep(0.03)

    async def serve(self, launch: Launch) -> None:
        entries = Source(launch.driver, Path(launch.config) if launch.config else None).load()
        classes = {entry.driver for entry in entries}
        hooks = [(c, name, getattr(c, name)) for c in classes for name in ("prepare", "release") if has_hook(c, name)]
        for driver, name, hook in hooks:
            setattr(driver, name, self.wrap(name, hook))
        self.inside.hooks = sorted({name for _, name, _ in hooks})
        under = "" if launch.confined else launch.root
        options = Options(
            node_name=launch.node_name,
            kubeconfig=launch.kubeconfig,
            kubelet_dir=under + KUBELET_DIR,
            device_plugin_dir=under + DEVICE_PLUGIN_DIR,
            cdi_dir=under + CDI_DIR,
            nri_socket=under + NRI_SOCKET,
            timing=_TIMING,
        )
        agent = Agent([_for_any_namespace(entry) for entry in entries], options)
        following = asyncio.create_task(self.follow(agent))
        try:
            await run_until_signalled(agent.run)
        finally:
            following.cancel()


def main(launch: Launch) -> None:
    logs.configure("info", as_json=False)
    probe = Probe(Path(launch.root))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(probe.serve(launch))
    except ConfigError as error:
        probe.inside.config_error = str(error)
        probe.write()
        sys.exit(2)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=Launch))
