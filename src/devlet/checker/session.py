"""Trying rules one after another. They share a bench until one fails, or ends the plugin."""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from devlet.checker.bench import POLL_SECONDS, Bench, Settings
from devlet.checker.rules import startup
from devlet.checker.verdicts import Failed, NotApplicable, Outcome, Rule, Verdict, some
from devlet.kubelet.server import RpcError
from devlet.model.errors import ConfigError
from devlet.sim.objects import PodFailure

T = TypeVar("T")

_RESOURCES_LIMIT = 8
# No rule has more waits and calls than this, one after another.
_STEPS = 6
# How long after its first registration a command may still begin to serve the other API.
_OTHER_API_SECONDS = 3
_TIDY_SECONDS = 10


async def _guarded(bench: Bench, work: Awaitable[T], seconds: float) -> T:
    """Ends `work` as soon as the plugin exits or floods, or the time is up."""
    task, deadline = asyncio.ensure_future(work), time.monotonic() + seconds
    try:
        while True:
            await asyncio.wait([task], timeout=POLL_SECONDS * 2)
            bench.require_sane()
            if task.done():
                return task.result()
            if time.monotonic() > deadline:
                raise Failed(f"it had not answered after {seconds:g} s")
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def _told(subjects_by_text: dict[str, list[str]]) -> str:
    if len(subjects_by_text) == 1:
        return next(iter(subjects_by_text))
    return "; ".join(f"{some(subjects)}: {text}" for text, subjects in subjects_by_text.items())


class Session:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        self._bench: Bench | None = None
        self._numbers = itertools.count(1)
        self._verdicts: dict[str, Verdict] = {}
        self._passed: dict[str, list[str]] = {}
        self._offered: dict[str, list[str]] = {"plugin": [""]}
        self._registered_at = 0.0

    async def close(self) -> None:
        bench, self._bench = self._bench, None
        if not bench:
            return
        try:
            if bench.should_run and bench.process:
                bench.set_mode("")
                bench.begin(min(bench.limit, _TIDY_SECONDS))
                with contextlib.suppress(Exception):
                    await _guarded(bench, bench.delete_pods(), bench.limit)
                bench.process.terminate()
                await bench.ends_within(bench.limit if bench.inside else min(bench.limit, 2))
        finally:
            await bench.close()

    async def _ready(self, rule: Rule) -> Bench:
        if not self._bench:
            self._bench = Bench(self._folder / str(next(self._numbers)), self._settings)
            await self._bench.open()
            if rule.needs:
                self._bench.begin(self._settings.timeout)
                trial = startup.starts if rule.needs == "starts" else startup.registers
                await _guarded(self._bench, trial(self._bench, ""), self._settings.timeout * _STEPS)
        return self._bench

    async def _subjects(self, bench: Bench, rule: Rule) -> list[str]:
        present = bench.resources if rule.scope == "resource" else bench.drivers
        if rule.scope not in self._offered:
            if not bench.inside:
                await bench.soon(present, self._registered_at + _OTHER_API_SECONDS - time.monotonic())
            self._offered[rule.scope] = present()[:_RESOURCES_LIMIT]
        if not (subjects := self._offered[rule.scope]):
            what = "Device Plugin resource" if rule.scope == "resource" else "DRA driver"
            raise NotApplicable(f"it registered no {what}")
        if rule.needs and self._verdicts[rule.needs].rule.scope == rule.scope:
            subjects = self._passed[rule.needs]
        if rule.scope != "plugin":
            await bench.soon(lambda: set(subjects) <= set(present()), self._settings.timeout)
        return subjects

    async def _try(self, rule: Rule) -> str:
        bench = await self._ready(rule)
        seen: dict[str, list[str]] = {}
        reasons: dict[str, list[str]] = {}
        for subject in await self._subjects(bench, rule):
            bench.begin(self._settings.timeout * rule.patience)
            seconds, about = max(bench.limit, self._settings.timeout) * _STEPS, f"{subject}: " if subject else ""
            try:
                seen.setdefault(await _guarded(bench, rule.trial(bench, subject), seconds), []).append(subject)
                self._passed.setdefault(rule.name, []).append(subject)
            except NotApplicable as reason:
                reasons.setdefault(str(reason), []).append(subject)
            except (Failed, RpcError, PodFailure) as error:
                if bench.should_run and "cannot call" in str(error) and await bench.ends_within(1):
                    bench.require_sane()  # a lost connection is noticed before the exit that caused it
                raise Failed(f"{about}{error}") from None
            if bench.pods:
                try:  # how it gives devices back is another rule's concern
                    await _guarded(bench, bench.delete_pods(), min(self._settings.timeout, _TIDY_SECONDS))
                except (Failed, PodFailure):
                    await self.close()
                    bench = await self._ready(rule)
            if seen and rule.once:
                break
        if not seen:
            raise NotApplicable(_told(reasons))
        return _told(seen | reasons)

    async def judge(self, rule: Rule) -> Verdict:
        began, output = time.monotonic(), list[str]()
        if rule.needs and (need := self._verdicts[rule.needs]).outcome != "passed":
            saw = f"{rule.needs} failed" if need.outcome == "failed" else need.saw
            self._verdicts[rule.name] = Verdict(rule, "not-applicable", saw)
            return self._verdicts[rule.name]
        outcome: Outcome = "passed"
        try:
            saw = await self._try(rule)
        except NotApplicable as reason:
            outcome, saw = "not-applicable", str(reason)
        except ConfigError:
            raise
        except Failed as error:
            outcome, saw = "failed", str(error)
        except Exception as error:  # nonsense can trip the decoders and the simulator anywhere
            outcome, saw = "failed", f"what it sent could not be understood: {type(error).__name__}: {error}"
        if rule.name == "registers":
            self._registered_at = time.monotonic()
        if bench := self._bench:
            saw = saw.replace(str(bench.root), "")[:1000]
            if outcome == "failed":
                output = bench.process.last_lines() if bench.process else []
                if bench.api.unserved:
                    saw += f" (the pretend API server does not serve {some(list(bench.api.unserved)):.300})"
            if outcome == "failed" or not bench.should_run:
                await self.close()
        self._verdicts[rule.name] = Verdict(rule, outcome, saw, time.monotonic() - began, output)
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
