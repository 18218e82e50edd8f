import asyncio
import contextlib
import json
import re
import socket
from pathlib import Path

import grpc
import pytest
import yaml
from msgspec.structs import force_setattr
from prometheus_client.parser import text_string_to_metric_families

import devlet
from devlet.agent.monitoring import metrics, probes
from devlet.drivers.computedomain.status import export_metrics
from devlet.kubelet.proto.health_pb2 import HealthCheckRequest, HealthCheckResponse
from devlet.platform.tasks import cancel
from devlet.sim import PodFailure
from tests.boards import NAME, ONE, Boards, board, raising, request, run_by
from tests.core.ledger_files import command

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _every_probe_checks(monkeypatch):
    monkeypatch.setattr(probes, "_CACHE_SECONDS", 0)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()


async def get(address, path):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()
    return int(head.split()[1]), body


async def scrape(address):
    families = list(text_string_to_metric_families((await get(address, "/metrics"))[1]))
    return {
        (s.name, *(v for _, v in sorted(s.labels.items()) if v != NAME)): s.value for f in families for s in f.samples
    }


async def check(address, service):
    def call():
        with grpc.insecure_channel(f"{address[0]}:{address[1]}", [("grpc.enable_http_proxy", 0)]) as channel:
            method = channel.unary_unary(
                "/grpc.health.v1.Health/Check", HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
            )
            try:
                return HealthCheckResponse.ServingStatus.Name(method(HealthCheckRequest(service=service), 30).status)
            except grpc.RpcError as error:
                return error.code().name

    return await asyncio.to_thread(call)


async def test_outage_of_the_kubelet_and_api_server_makes_the_agent_unready_and_leaves_it_alive(node):
    http, rpc = free_address(), free_address()
    await node.start_agent(Boards().entry(), listen=http, listen_grpc=rpc)
    assert [await check(rpc, service) for service in ("", "readiness", "x")] == ["SERVING", "SERVING", "NOT_FOUND"]

    await node.stop_kubelet()
    await node.api.stop()

    status, why = await get(http, "/readyz")
    assert (status, f"{NAME}/board" in why) == (503, True)
    assert await get(http, "/healthz") == (200, "ok\n")
    assert [await check(rpc, service) for service in ("liveness", "readiness")] == ["SERVING", "NOT_SERVING"]


@pytest.mark.parametrize("which", [0, 1, 2], ids=["DRA endpoint", "registration", "device plugin"])
async def test_own_socket_that_no_longer_answers_fails_the_liveness_probe(node, which):
    http = free_address()
    running = await node.start_agent(Boards().entry(), listen=http)
    server = running.agent.supervisors[0].servers()[which]

    async def broken(stream, request):
        raise RuntimeError("wedged")

    with contextlib.ExitStack() as restore:
        for route in server._routes.routes:
            restore.callback(force_setattr, route, "answer", route.answer)  # A route is frozen, and agents share some.
            force_setattr(route, "answer", broken)

        assert await get(http, "/healthz") == (503, "RuntimeError: wedged\n")


async def test_agent_that_waits_for_the_lock_is_ready(node):
    boards, http = Boards(), free_address()
    await node.start_agent(boards.entry())
    second = await node.start_agent(boards.entry(), listen=http)
    assert (await get(http, "/readyz"), second.agent.supervisors[0].runtime) == ((200, "ok\n"), None)


async def test_idle_connections_do_not_shut_out_a_probe(node):
    http = free_address()
    await node.start_agent(Boards().entry(), listen=http)
    idle = [await asyncio.open_connection(*http) for _ in range(80)]
    assert await get(http, "/healthz") == (200, "ok\n")
    for _, writer in idle:
        writer.close()


async def test_metrics_count_what_happened_and_are_the_ones_that_the_manual_and_rules_name(node):
    boards, http = Boards([board("b0"), board("b1"), board("b2", fault="hot")]), free_address()
    await node.start_agent(boards.entry(podMetrics=True), listen=http)
    await node.run_pod(limits=ONE)
    await command(node, "cordon", device="b2", reason='the "fan"')
    boards.on_prepare = raising(devlet.Rejected("no"))
    with pytest.raises(PodFailure):
        await run_by(node, "dra")
    await get(http, "/healthz")

    found = await scrape(http)

    expected = {
        ("devlet_devices", "board", "held"): 1,
        ("devlet_devices", "board", "faulty"): 1,
        ("devlet_holders", "device-plugin"): 1,
        ("devlet_device_cordoned", "b2", 'the "fan"', "board"): 1,
        ("devlet_ready",): 1,
        ("devlet_calls_total", "Allocate", "ok"): 1,
        ("devlet_calls_total", "NodePrepareResources", "error"): 1,
        ("devlet_calls_total", "NodePrepareResources", "ok"): 0,
        ("devlet_call_duration_seconds_count", "Allocate"): 1,
        ("devlet_calls_in_flight", "Allocate"): 0,
        ("devlet_hook_duration_seconds_count", "prepare"): 2,
        ("devlet_hook_duration_seconds_bucket", "prepare", "45.0"): 2,
        ("devlet_hook_duration_seconds_bucket", "prepare", "+Inf"): 2,
        ("devlet_hook_failures_total", "prepare", "rejected"): 1,
        ("devlet_registrations_total", "dra"): 1,
        ("devlet_slice_writes_total", "ok", "create"): 1,
    }
    assert {key: found.get(key) for key in expected} == expected

    def names(text):
        return {re.sub("_(bucket|sum|count)$", "", name) for name in re.findall(r"\bdevlet_[a-z_]+", text)}

    served = names(" ".join(key[0] for key in found))
    assert names((ROOT / "docs/monitoring.md").read_text().partition("\n### ")[0]) == served
    assert names(json.dumps(yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text()))) <= served
    assert names((ROOT / "deploy/dashboard.json").read_text()) <= served


@pytest.mark.parametrize("asked", [False, True])
async def test_metrics_name_each_pod_of_a_device_only_if_the_entry_asks_for_that(node, asked):
    http = free_address()
    await node.start_agent(Boards([board("b0", shares=3)]).entry(**{"podMetrics": True} if asked else {}), listen=http)
    await node.run_pod("web", limits={f"{NAME}/board": 2}, namespace="shop")
    await node.until(lambda: len(node.published(NAME)) == 1)
    claim = node.claim(request(), name="job")
    first, *_ = [await node.run_pod(name, claims=[claim]) for name in ("first", "second", "third")]
    await node.delete_pod(first)

    found = {key[1:]: value for key, value in (await scrape(http)).items() if key[0] == "devlet_device_holder"}

    expected = {
        ("device-plugin", "", "b0", "web", "shop", "board"): 2,
        ("dra", "job", "b0", "second", "default", "board"): 1,
        ("dra", "job", "b0", "third", "default", "board"): 1,
    }
    assert found == (expected if asked else {})
    [device] = (await command(node, "status"))["devices"]
    assert [(each["namespace"], [pod["name"] for pod in each["pods"]]) for each in device["holders"]] == [
        ("shop", ["web"]),
        ("default", ["second", "third"]),
    ]


async def test_controllers_gauges_are_served_only_while_it_exports_them():
    async def served():
        lines = (await metrics.programs_page()).decode().splitlines()
        return dict(line.split() for line in lines if line.startswith("devlet_"))

    nodes = [{"status": status} for status in ("Ready", "Ready", "NotReady")]
    domains = [
        {"metadata": {}},
        {"metadata": {}, "status": {"status": "NotReady", "nodes": nodes}},
        {"metadata": {"deletionTimestamp": "now"}, "status": {"status": "Ready"}},
    ]
    leading = asyncio.create_task(export_metrics("a.io", {"ComputeDomain": domains}))
    await asyncio.sleep(0)
    found = await served()
    await cancel([leading])

    assert await served() == {}
    assert found == {
        'devlet_compute_domains{driver="a.io",status="Ready"}': "0.0",
        'devlet_compute_domains{driver="a.io",status="NotReady"}': "2.0",
        'devlet_compute_domains{driver="a.io",status="Terminating"}': "1.0",
        'devlet_compute_domain_members{driver="a.io",status="Ready"}': "2.0",
        'devlet_compute_domain_members{driver="a.io",status="NotReady"}': "1.0",
    }
    assert all(f"`{key.partition('{')[0]}`" in (ROOT / "docs/monitoring.md").read_text() for key in found)


async def test_resource_labels_are_bounded(node, monkeypatch):
    monkeypatch.setattr(metrics, "RESOURCE_LABELS_LIMIT", 2)
    http = free_address()
    await node.start_agent(Boards([board(f"b{n}", resource=f"r{n}") for n in range(5)]).entry(), listen=http, api="dra")
    free = {key[1]: value for key, value in (await scrape(http)).items() if key[::2] == ("devlet_devices", "free")}
    assert free == {"r0": 1, "r1": 1, "(other)": 3}
