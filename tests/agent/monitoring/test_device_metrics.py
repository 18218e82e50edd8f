import asyncio
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

import devlet
from devlet.agent.monitoring import device_metrics
from devlet.config import entry_for
from tests.agent.monitoring.test_probes_and_metrics import free_address, get, scrape
from tests.boards import NAME, ONE, Boards, board, request

COMPLETE = "devlet_device_metrics_complete"


@pytest.fixture(autouse=True)
def _every_scrape_reads(monkeypatch):
    monkeypatch.setattr(device_metrics, "CACHE_SECONDS", 0)


def watts(self, devices):
    return {device.id: {"watts": 70} for device in devices}


def boards(hook=watts, **keys):
    return Boards([board("b0", shares=3)], traits={"device_metrics": hook}).entry(**keys)


class Meter(devlet.Driver):
    name = "meter.example.com"
    device_metrics = watts

    def discover(self):
        yield devlet.Device("m0", "meter")


@pytest.mark.parametrize("asked", [False, True])
async def test_device_has_one_series_with_the_labels_that_all_its_holders_share(node, asked):
    async def holder():
        found = [(key, value) for key, value in (await scrape(http)).items() if key[0] == "devlet_driver_watts"]
        [((_, device, pod, namespace, resource), value)] = found
        assert (device, resource, value) == ("b0", "board", 70)
        return namespace, pod

    await node.start_agent(boards(podMetrics=asked), listen=(http := free_address()))
    seen = [await holder()]
    claim = node.claim(request(), name="job")
    for name in ("first", "second"):
        await node.run_pod(name, claims=[claim])
        seen.append(await holder())
    await node.run_pod("first", limits=ONE, namespace="shop")
    seen.append(await holder())
    assert seen == ([("", ""), ("default", "first"), ("default", ""), ("", "")] if asked else [("", "")] * 4)


async def test_hook_runs_only_for_scrapes_and_a_flood_of_them_shares_one_call(node, monkeypatch):
    monkeypatch.setattr(device_metrics, "CACHE_SECONDS", 3600)
    calls = []
    await node.start_agent(boards(lambda *_: calls.append(1) or {}), listen=(http := free_address()))
    await get(http, "/readyz")
    assert not calls
    await asyncio.gather(*(scrape(http) for _ in range(5)))
    assert (await scrape(http))[COMPLETE,] == 1 and len(calls) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_hook_that_hangs_hides_no_other_driver_and_piles_nothing_up(node, monkeypatch, is_async):
    monkeypatch.setattr(device_metrics, "HOOK_SECONDS", 0.15)
    mended, inside = threading.Event(), []

    def plain(self, devices):
        inside.append(1)
        mended.wait(60)
        return watts(self, devices)

    async def waiting(self, devices):
        inside.append(1)
        try:
            return watts(self, devices) if mended.is_set() else await asyncio.Future()
        finally:
            inside.pop()

    class Quick(Meter):
        async def device_metrics(self, devices):
            return watts(self, devices)

    await node.start_agent(boards(waiting if is_async else plain), entry_for(Quick), listen=(http := free_address()))
    for _ in range(3):
        found = await scrape(http)
        assert (found[COMPLETE,], found["devlet_driver_watts", "m0", Meter.name, "", "", "meter"]) == (0, 70)
        assert len(inside) <= 1
    mended.set()
    async with asyncio.timeout(30):
        while not (await scrape(http))[COMPLETE,]:
            pass


async def test_odd_names_and_ids_leave_a_valid_page_with_no_series_twice(node):
    odd = 'x_created "\\'
    result = {"b0": {"watts": 1, "watts_total": 2, "devlet_ready": 0, "ready": 0, "a b": 1}, odd: {"watts": 3}}
    await node.start_agent(boards(lambda *_: result), entry_for(Meter), listen=(http := free_address()))
    page = (await get(http, "/metrics"))[1]
    typed = [line.split()[2] for line in page.splitlines() if line.startswith("# TYPE")]
    series = [(s.name, *s.labels.items()) for f in text_string_to_metric_families(page) for s in f.samples]
    assert len(set(typed)) == len(typed) and len(set(series)) == len(series)
    assert "# TYPE devlet_driver_watts_total counter" in page and "# TYPE devlet_driver_watts gauge" in page
    found = await scrape(http)
    assert (found["devlet_ready",], found[COMPLETE,], found["devlet_driver_watts", odd, "", "", ""]) == (1, 0, 3)


async def test_hook_that_raises_is_logged_once(node, caplog):
    await node.start_agent(boards(lambda *_: 1 / 0), listen=(http := free_address()))
    assert [(await scrape(http))[COMPLETE,] for _ in range(2)] == [0, 0]
    assert sum("division by zero" in record.getMessage() for record in caplog.records) == 1


def test_the_test_kit_reads_the_numbers_and_fails_for_a_bad_one(devlet_node):
    devlet_node.start(Meter)
    assert devlet_node.metrics() == {"m0": {"watts": 70}}
    with pytest.raises(ValueError, match=Meter.name):
        devlet_node.metrics(NAME)
    devlet_node.driver.device_metrics = lambda devices: {"m0": {"Watts": 70}}
    with pytest.raises(AssertionError, match="Watts"):
        devlet_node.metrics()
