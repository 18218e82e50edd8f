"""The Prometheus metrics that `--listen` serves.

Gauges are read from the drivers at each scrape, and counters and histograms from `Measurements`. The agent imports this
module at the first scrape, so prometheus-client delays no start, and takes no memory on a node that nobody scrapes.

The names and labels are public. Unless an entry has `podMetrics`, no label takes its value from a pod or a claim, so
users cannot create series and a scrape names none of their pods.
"""

import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from devlet.agent.monitoring.device_metrics import PREFIX, DeviceMetricsReader
from devlet.agent.monitoring.measurements import BUCKET_SECONDS, Durations, Labels, Measurements
from devlet.agent.per_driver.commands import DEVICE_STATES
from devlet.agent.per_driver.supervisor import DriverSupervisor
from devlet.core.withholding import CAUSES
from devlet.model.allocation import DEVICE_PLUGIN, DRA
from devlet.model.errors import explain

log = logging.getLogger(__name__)

# A driver may make a resource for each volume, and Prometheus keeps a series for every label value that it has seen.
# So only a driver's first resources get a label of their own.
RESOURCE_LABELS_LIMIT = 64
OTHER_RESOURCES = "(other)"
# The library itself registers metrics about Python in its default registry. The rest belong to `device_metrics`.
_NOT_PASSED_ON = ("python_gc_", "python_info", PREFIX, "devlet_device_metrics_")
_CREATED = re.compile(rb"(# (HELP|TYPE) )?[\w:]+_created[{ ]")


def _shares_by_pod(devices: Iterable[dict[str, Any]]) -> Counter[tuple[str, ...]]:
    """Keyed by the labels of `devlet_device_holder` that follow `driver`. What is not known yet is left empty."""
    shares: Counter[tuple[str, ...]] = Counter()
    for device in devices:
        for holder in device["holders"]:
            labels = device["resource"], device["id"], holder["api"], (holder["claim"] or "").partition("/")[2]
            for name in {pod["name"] or "" for pod in holder["pods"]} or {""}:
                shares[*labels, holder["namespace"] or "", name] += holder["shares"]
    return shares


class _StateGauges(Collector):
    def __init__(
        self, supervisors: Callable[[], list[DriverSupervisor]], config_problem: Callable[[], str | None]
    ) -> None:
        self._supervisors = supervisors
        self._config_problem = config_problem
        self._labelled: dict[str, set[str]] = defaultdict(set)

    def _label(self, driver: str, resource: str) -> str:
        if len(self._labelled[driver]) < RESOURCE_LABELS_LIMIT:
            self._labelled[driver].add(resource)
        return resource if resource in self._labelled[driver] else OTHER_RESOURCES

    def collect(self) -> Iterator[Metric]:
        devices = GaugeMetricFamily("devlet_devices", "Devices by state.", labels=["driver", "resource", "state"])
        holders = GaugeMetricFamily("devlet_holders", "Allocations that exist now.", labels=["driver", "api"])
        ready = GaugeMetricFamily("devlet_ready", "1 if the driver is registered and published.", labels=["driver"])
        withheld = GaugeMetricFamily(
            "devlet_withheld_devices", "Devices that cannot be granted promptly.", labels=["driver", "cause"]
        )
        cordoned = GaugeMetricFamily(
            "devlet_device_cordoned", "1 for each cordoned device.", labels=["driver", "resource", "device", "reason"]
        )
        # Prometheus gives each series the `namespace` and `pod` of the agent itself, so these labels have other names.
        used = GaugeMetricFamily(
            "devlet_device_holder",
            "The shares of a device that a pod has.",
            labels=["driver", "resource", "device", "api", "claim", "pod_namespace", "pod_name"],
        )
        for supervisor in self._supervisors():
            name = supervisor.entry.name
            ready.add_metric([name], not supervisor.unready())
            if (runtime := supervisor.runtime) and (core := runtime.core):
                status = runtime.devices_status()
                for device in (device for device in status if device["cordons"]):
                    cordoned.add_metric([name, device["resource"], device["id"], device["cordons"][0]["reason"]], 1)
                for labels, shares in _shares_by_pod(status if supervisor.entry.pod_metrics else ()).items():
                    used.add_metric([name, *labels], shares)
                counts = Counter((self._label(name, d["resource"]), d["state"]) for d in status)
                fixed = (self._label(name, resource) for resource in core.inventory.snapshot.fixed_resources)
                for resource in sorted({*fixed, *(resource for resource, _ in counts)}):
                    for state in DEVICE_STATES:
                        devices.add_metric([name, resource, state], counts[resource, state])
                apis = Counter(record.api for record in core.ledger.records.values())
                for api in (DEVICE_PLUGIN, DRA):
                    holders.add_metric([name, api], apis[api])
                causes = core.usage.withholding.counts()
                for cause in CAUSES:
                    withheld.add_metric([name, cause], causes[cause])
        yield from (devices, holders, ready, withheld, cordoned, used)
        applied = not self._config_problem()
        yield GaugeMetricFamily(
            "devlet_config_applied", "0 while an edit of the config file has not been applied.", applied
        )


def _counts(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, counts: Counter[Labels], *labels: str
) -> Metric:
    family = kind(f"devlet_{name}", text, labels=["driver", *labels])
    for values, count in counts.items():
        family.add_metric(values, count)
    return family


def _histogram(name: str, text: str, durations: Mapping[Labels, Durations], label: str) -> Metric:
    family = HistogramMetricFamily(f"devlet_{name}", text, labels=["driver", label])
    for values, each in durations.items():
        buckets = zip(map(floatToGoString, BUCKET_SECONDS), itertools.accumulate(each.counts), strict=True)
        family.add_metric(values, list(buckets), each.seconds)
    return family


class _Measured(Collector):
    def __init__(self, measurements: Measurements) -> None:
        self._measurements = measurements

    def collect(self) -> list[Metric]:
        now, counter = self._measurements, partial(_counts, CounterMetricFamily)
        return [
            counter("calls_total", "The kubelet's calls.", now.calls, "method", "result"),
            _histogram("call_duration_seconds", "How long the kubelet's calls took.", now.call_durations, "method"),
            _counts(GaugeMetricFamily, "calls_in_flight", "Unanswered calls.", now.calls_in_flight, "method"),
            _histogram("hook_duration_seconds", "How long each attempt at a hook took.", now.hook_durations, "hook"),
            counter("hook_failures_total", "Attempts at a hook that raised.", now.hook_failures, "hook", "kind"),
            counter("registrations_total", "Registrations with the kubelet.", now.registrations, "api"),
            counter("slice_writes_total", "Writes of ResourceSlices.", now.slice_writes, "verb", "result"),
        ]


class _WithDriverMetrics(Collector):
    """Adds the metrics that drivers have put in the library's default registry. On a clash of names, devlet's wins."""

    def __init__(self, own: Collector, of_devices: Sequence[Metric]) -> None:
        self._own, self._of_devices = own, of_devices

    def collect(self) -> list[Metric]:
        families = {family.name: family for family in self._own.collect()}
        try:
            for family in REGISTRY.collect():
                if family.samples and not family.name.startswith(_NOT_PASSED_ON):
                    families.setdefault(family.name, family)
        except Exception as error:  # a driver's collector may raise anything
            log.warning("a driver's metrics cannot be collected: %s", explain(error))
        return [*families.values(), *self._of_devices]


def _render(own: Collector, of_devices: Sequence[Metric] = ()) -> bytes:
    # The library adds a series with the time of creation beside each counter, which nothing here needs.
    lines = generate_latest(_WithDriverMetrics(own, of_devices)).splitlines(keepends=True)
    return b"".join(line for line in lines if not _CREATED.match(line))


async def programs_page() -> bytes:
    """The page of `devlet run --program`, which serves no devices: the process's metrics and the drivers' own."""
    return _render(ProcessCollector(registry=None))


class MetricsPage:
    def __init__(
        self,
        measurements: Measurements,
        supervisors: Callable[[], list[DriverSupervisor]],
        config_problem: Callable[[], str | None],
    ) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_StateGauges(supervisors, config_problem))
        ProcessCollector(registry=self._registry)
        self._registry.register(_Measured(measurements))
        self._devices = DeviceMetricsReader(supervisors)

    async def render(self) -> bytes:
        return _render(self._registry, await self._devices.families())
