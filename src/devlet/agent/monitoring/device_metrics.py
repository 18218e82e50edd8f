"""Calls the drivers' `device_metrics` hooks for a scrape, and makes Prometheus series of their numbers.

All drivers are asked at once, and each has at most one call under way. A plain hook that hangs therefore costs one
thread, and delays only the scrapes that come within its time limit.

A device has one series for each name, however many pods hold it, so a sum never counts a device twice.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from devlet.agent.per_driver.runtime import DriverRuntime
from devlet.agent.per_driver.supervisor import DriverSupervisor
from devlet.core.hooks import Hooks
from devlet.model.errors import explain
from devlet.model.metrics import CheckedMetrics, check_metrics, is_counter
from devlet.platform.telemetry import about

log = logging.getLogger(__name__)

PREFIX = "devlet_driver_"
"""None of devlet's own metrics begins with this, so a driver cannot shadow one."""
# Prometheus gives up on a scrape after 10 s by default.
HOOK_SECONDS = 3.0
# Anyone who can reach the port can scrape, and must not be able to keep the hardware busy.
CACHE_SECONDS = 1.0
_LABELS = ("driver", "resource", "device", "pod_namespace", "pod_name")


def _late() -> CheckedMetrics:
    return CheckedMetrics({}, f"it has not returned within {HOOK_SECONDS:g} s")


async def call_hook(runtime: DriverRuntime) -> CheckedMetrics:
    """An async hook is cancelled when its time is up. For a plain one, this returns only when its thread ends."""
    hook, devices = runtime.driver.device_metrics, list(runtime.core.usage.devices()) if runtime.core else []
    limit = asyncio.timeout(HOOK_SECONDS if inspect.iscoroutinefunction(hook) else None)
    try:
        async with limit:
            return check_metrics(await Hooks().call(hook, devices))
    except Exception as error:
        return _late() if limit.expired() else CheckedMetrics({}, explain(error))


def _only(values: set[str | None]) -> str:
    return (values.pop() or "") if len(values) == 1 else ""


def _holder_labels(holders: list[dict[str, Any]]) -> tuple[str, str]:
    """The namespace and the pod, each only if all of the device's holders have the same one."""
    namespace = _only({holder["namespace"] for holder in holders})
    pods = {pod["name"] for holder in holders for pod in holder["pods"] or [{"name": None}]}
    return namespace, _only(pods) if namespace else ""


@dataclass(frozen=True)
class _Call:
    task: asyncio.Task[CheckedMetrics]
    began: float


class DeviceMetricsReader:
    def __init__(self, supervisors: Callable[[], list[DriverSupervisor]]) -> None:
        self._supervisors = supervisors
        # These are kept by name, so that a driver which is restarted again and again piles up no threads either.
        self._calls: dict[str, _Call] = {}
        self._failing: set[str] = set()

    async def _read(self, name: str, runtime: DriverRuntime) -> CheckedMetrics:
        now, call = asyncio.get_running_loop().time(), self._calls.get(name)
        with about(driver=name):
            if call is None or (call.task.done() and now >= call.began + CACHE_SECONDS):
                call = self._calls[name] = _Call(asyncio.create_task(call_hook(runtime)), now)
            if not call.task.done():
                await asyncio.wait([call.task], timeout=max(0, call.began + HOOK_SECONDS - now))
            result = call.task.result() if call.task.done() else _late()
            if result.problem and name not in self._failing:
                log.warning("device_metrics: %s", result.problem)
        (self._failing.add if result.problem else self._failing.discard)(name)
        return result

    async def families(self) -> list[Metric]:
        asked = [
            (each.entry, runtime)
            for each in self._supervisors()
            if "device_metrics" in each.entry.traits.hooks and (runtime := each.runtime) and runtime.inventory.known
        ]
        results = await asyncio.gather(*(self._read(entry.name, runtime) for entry, runtime in asked))
        complete = GaugeMetricFamily(
            "devlet_device_metrics_complete", "0 if any of the driver's own numbers were left out.", labels=["driver"]
        )
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for (entry, runtime), result in zip(asked, results, strict=True):
            complete.add_metric([entry.name], not result.problem)
            for name, labels, value in _series(runtime, result, with_pods=entry.pod_metrics):
                if name not in families:
                    kind = CounterMetricFamily if is_counter(name) else GaugeMetricFamily
                    families[name] = kind(PREFIX + name, "Published by the device's driver.", labels=_LABELS)
                families[name].add_metric([entry.name, *labels], value)
        return [complete, *families.values()]


def _series(
    runtime: DriverRuntime, result: CheckedMetrics, *, with_pods: bool
) -> Iterator[tuple[str, tuple[str, ...], float]]:
    devices = {device["id"]: device for device in (runtime.devices_status() if result.values else ())}
    for id, values in result.values.items():
        device = devices.get(id, {"resource": "", "holders": []})
        labels = device["resource"], id, *_holder_labels(device["holders"] if with_pods else [])
        yield from ((name, labels, value) for name, value in values.items())
