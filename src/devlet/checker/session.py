"""Tests a plugin against the rules of `devlet check`, one after another, and gives each a verdict.

Starting the plugin is slow, so the rules share one simulated node. After a rule fails or stops the plugin, the next
rule gets a new node, so that one fault fails only one rule. A rule whose prerequisite did not pass is not applicable.
Nothing that the plugin does may hang or crash the checker: it only fails the current rule.
"""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from devlet.checker.node import POLL_SECONDS, Settings, SimulatedNode
from devlet.checker.rules import RULES, startup
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable, Outcome, Verdict, short_list
from devlet.kubelet.server import RpcError
from devlet.model.errors import ConfigError
from devlet.sim.objects import PodFailure

T = TypeVar("T")

# A rule is tested on at most this many resources or drivers.
_RESOURCES_LIMIT = 8
# No rule makes more waits and calls in a row than this, so a whole rule gets this multiple of the timeout.
_STEPS = 6
# How long after its first registration a command may still begin to serve the other API.
_OTHER_API_SECONDS = 3
_CLEANUP_SECONDS = 10


async def _run_watched(node: SimulatedNode, work: Awaitable[T], seconds: float) -> T:
    """Await `work`, but fail as soon as the plugin exits or floods the node with messages, or the time is up."""
    task, deadline = asyncio.ensure_future(work), time.monotonic() + seconds
    try:
        while True:
            await asyncio.wait([task], timeout=POLL_SECONDS * 2)
            node.raise_if_plugin_broke()
            if task.done():
                return task.result()
            if time.monotonic() > deadline:
                raise Failed(f"it had not answered after {seconds:g} s")
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def _summarize(subjects_by_text: dict[str, list[str]]) -> str:
    if len(subjects_by_text) == 1:
        return next(iter(subjects_by_text))
    return "; ".join(f"{short_list(subjects)}: {text}" for text, subjects in subjects_by_text.items())


class Session:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._node: SimulatedNode | None = None
        self._numbers = itertools.count(1)
        self._verdicts: dict[str, Verdict] = {}
        self._passed: dict[str, list[str]] = {}
        """By rule, the resources or drivers that passed it."""
        self._offered: dict[str, list[str]] = {"plugin": [""]}
        """By scope, the resources or drivers that the plugin registered."""
        self._registered_at = 0.0

    async def close(self) -> None:
        node, self._node = self._node, None
        if not node:
            return
        try:
            if node.should_run and node.process:
                node.set_hook_mode("")
                node.begin_rule(min(node.timeout, _CLEANUP_SECONDS))
                with contextlib.suppress(Exception):
                    await _run_watched(node, node.delete_pods(), node.timeout)
                node.process.terminate()
                await node.exits_within(node.timeout if node.agent_status else min(node.timeout, 2))
        finally:
            await node.close()

    async def _node_for(self, rule: Rule) -> SimulatedNode:
        if not self._node:
            self._node = SimulatedNode(self._folder / str(next(self._numbers)), self._settings)
            await self._node.open()
            if rule.needs:
                self._node.begin_rule(self._settings.timeout)
                start = startup.starts if rule.needs == "starts" else startup.registers
                await _run_watched(self._node, start(self._node, ""), self._settings.timeout * _STEPS)
        return self._node

    async def _subjects(self, node: SimulatedNode, rule: Rule) -> list[str]:
        """The resources or drivers to test the rule on. For a rule about the whole plugin, this is one empty name."""
        present = node.resources if rule.scope == "resource" else node.drivers
        if rule.scope not in self._offered:
            if not node.agent_status:
                await node.wait_until(present, self._registered_at + _OTHER_API_SECONDS - time.monotonic())
            self._offered[rule.scope] = present()[:_RESOURCES_LIMIT]
        if not (subjects := self._offered[rule.scope]):
            what = "Device Plugin resource" if rule.scope == "resource" else "DRA driver"
            raise NotApplicable(f"it registered no {what}")
        if rule.needs and RULES[rule.needs].scope == rule.scope:
            subjects = self._passed[rule.needs]
        if rule.scope != "plugin":
            await node.wait_until(lambda: set(subjects) <= set(present()), self._settings.timeout)
        return subjects

    async def _test(self, rule: Rule) -> str:
        node = await self._node_for(rule)
        seen: dict[str, list[str]] = {}
        reasons: dict[str, list[str]] = {}
        for subject in await self._subjects(node, rule):
            node.begin_rule(self._settings.timeout * rule.timeout_factor)
            seconds, about = max(node.timeout, self._settings.timeout) * _STEPS, f"{subject}: " if subject else ""
            try:
                seen.setdefault(await _run_watched(node, rule.test(node, subject), seconds), []).append(subject)
                self._passed.setdefault(rule.name, []).append(subject)
            except NotApplicable as reason:
                reasons.setdefault(str(reason), []).append(subject)
            except (Failed, RpcError, PodFailure) as error:
                if node.should_run and "cannot call" in str(error) and await node.exits_within(1):
                    node.raise_if_plugin_broke()  # Report the exit, and not the lost connection that it caused.
                raise Failed(f"{about}{error}") from None
            if node.pods:
                try:  # A failure to release devices is left to the rule that tests it.
                    await _run_watched(node, node.delete_pods(), min(self._settings.timeout, _CLEANUP_SECONDS))
                except (Failed, PodFailure):
                    await self.close()
                    node = await self._node_for(rule)
            if seen and rule.once:
                break
        if not seen:
            raise NotApplicable(_summarize(reasons))
        return _summarize(seen | reasons)

    async def judge(self, rule: Rule) -> Verdict:
        began, output = time.monotonic(), list[str]()
        if rule.needs and (need := self._verdicts[rule.needs]).outcome != "passed":
            saw = f"{rule.needs} failed" if need.outcome == "failed" else need.saw
            self._verdicts[rule.name] = Verdict(rule.name, rule.effect, "not-applicable", saw)
            return self._verdicts[rule.name]
        outcome: Outcome = "passed"
        try:
            saw = await self._test(rule)
        except NotApplicable as reason:
            outcome, saw = "not-applicable", str(reason)
        except ConfigError:
            raise
        except Failed as error:
            outcome, saw = "failed", str(error)
        except Exception as error:  # A malformed message can raise anything in a decoder or in the simulator.
            outcome, saw = "failed", f"what it sent could not be understood: {type(error).__name__}: {error}"
        if rule.name == "registers":
            self._registered_at = time.monotonic()
        if node := self._node:
            saw = saw.replace(str(node.root), "")[:1000]
            if outcome == "failed":
                output = node.process.last_lines() if node.process else []
                if node.api.unserved:
                    saw += f" (the simulated API server does not serve {short_list(list(node.api.unserved)):.300})"
            if outcome == "failed" or not node.should_run:
                await self.close()
        self._verdicts[rule.name] = Verdict(rule.name, rule.effect, outcome, saw, time.monotonic() - began, output)
        return self._verdicts[rule.name]


async def check(
    settings: Settings, rules: Sequence[Rule], on_verdict: Callable[[Verdict], None] = lambda verdict: None
) -> list[Verdict]:
    verdicts = []
    with tempfile.TemporaryDirectory(prefix="devlet-", ignore_cleanup_errors=True) as folder:
        session = Session(Path(folder).resolve(), settings)
        try:
            for rule in rules:
                verdicts.append(await session.judge(rule))
                on_verdict(verdicts[-1])
        finally:
            await session.close()
    return verdicts
