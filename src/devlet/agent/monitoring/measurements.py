"""Counts and times the agent's work for the metrics page, from the moment that the agent starts.

The figures are plain numbers, which `metrics.py` hands to prometheus-client at each scrape. Only the event loop changes
or reads them. The first label of each is the name of the driver that the current task works for.
"""

import bisect
import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from devlet.model.errors import NotYet, Rejected
from devlet.platform.telemetry import Meters, Outcome, subject

BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2, 10, 30, 45, math.inf)
Labels = tuple[str, ...]


def _driver() -> str:
    return subject.get().get("driver", "")


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * len(BUCKET_SECONDS)
        """For each bucket, how many durations fit in it and in no shorter one."""
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


class Measurements(Meters):
    def __init__(self) -> None:
        self.calls: Counter[Labels] = Counter()
        self.calls_in_flight: Counter[Labels] = Counter()
        self.call_durations: defaultdict[Labels, Durations] = defaultdict(Durations)
        self.hook_durations: defaultdict[Labels, Durations] = defaultdict(Durations)
        self.hook_failures: Counter[Labels] = Counter()
        self.registrations: Counter[Labels] = Counter()
        self.slice_writes: Counter[Labels] = Counter()

    @contextlib.contextmanager
    def call(self, method: str, outcome: Outcome) -> Iterator[None]:
        driver, began, result = _driver(), time.monotonic(), "error"
        self.calls_in_flight[driver, method] += 1
        try:
            yield
            result = "error" if outcome.failed else "ok"
        finally:
            self.calls_in_flight[driver, method] -= 1
            # Both series are created at the first call, because rate() sees no increase in one that starts at 1.
            for each in ("ok", "error"):
                self.calls[driver, method, each] += each == result
            self.call_durations[driver, method].add(time.monotonic() - began)

    @contextlib.contextmanager
    def hook(self, name: str) -> Iterator[None]:
        driver, began, failure = _driver(), time.monotonic(), None
        try:
            yield
        except Exception as error:
            failure = "not-yet" if isinstance(error, NotYet) else "rejected" if isinstance(error, Rejected) else "error"
            raise
        finally:
            for kind in ("not-yet", "rejected", "error"):
                self.hook_failures[driver, name, kind] += kind == failure
            self.hook_durations[driver, name].add(time.monotonic() - began)

    @contextlib.contextmanager
    def slice_write(self, verb: str) -> Iterator[None]:
        result = "error"
        try:
            yield
            result = "ok"
        finally:
            self.slice_writes[_driver(), verb, result] += 1

    def registration(self, api: str) -> None:
        self.registrations[_driver(), api] += 1
