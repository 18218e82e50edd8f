import asyncio
import json
import socket

import pytest

from devlet.sim import Request

CONFIG = "drivers: [{type: mock, name: gpu.example.com, resources: {gpu: {count: 2}}}]"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "devlet.yaml").write_text(CONFIG)
    return tmp_path / "devlet.yaml"


async def get(port, path):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()
    return int(head.split()[1]), body


async def test_agent_serves_logs_json_answers_probes_and_stops_cleanly(node, start_devlet, config):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"DEVLET_CONFIG": str(config), "DEVLET_LOG_FORMAT": "json"}
    process = await start_devlet("run", *node.flags(), f"--listen=127.0.0.1:{port}", env=env)
    await node.until(lambda: node.published("gpu.example.com") and node.healthy("gpu.example.com/gpu"), 30)
    await node.run_pod("train", claims=[node.claim(Request("gpu.example.com"), name="one-gpu")])

    assert await get(port, "/healthz") == await get(port, "/readyz") == (200, "ok\n")
    assert (
        'devlet_devices{driver="gpu.example.com",resource="gpu",state="held"} 1.0' in (await get(port, "/metrics"))[1]
    )
    await node.stop_kubelet()
    status, why = await get(port, "/readyz")
    assert (status, "gpu.example.com/gpu" in why, (await get(port, "/healthz"))[0]) == (503, True, 200)

    process.terminate()
    lines = [json.loads(line) for line in (await process.communicate())[1].splitlines()]
    assert process.returncode == 0
    [prepared] = [line for line in lines if line["message"] == "prepared"]
    assert prepared.items() >= {"driver": "gpu.example.com", "claim": "default/one-gpu", "device": "gpu-0"}.items()
    assert prepared["pod"] == "default/train"
    assert [path for path in node.path("/var/lib/kubelet").rglob("*") if path.is_socket()] == []
    assert len(node.cdi_files()) == 1


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], ["--config", "FILE.py:Class"]),
        (["--config", "missing.yaml"], ["missing.yaml"]),
        (["--config", "{config}", "--node-name", "Not A Node"], ["'Not A Node'", "--node-name"]),
        (["--config", "{config}", "--listen", "8080"], ["--listen", "'8080'", "HOST:PORT"]),
        (["--config", "{config}", "--kubeconfig", "absent"], ["absent", "--kubeconfig"]),
        (["--config", "{config}", "--kubeconfig", "{config}"], ["credentials", "devlet.yaml"]),
        (["--config", "{config}", "--api", "dra"], ["credentials"]),
        (["--config", "{config}", "--domain", "a.b"], ["devlet.yaml:1", "--domain"]),
    ],
)
async def test_bad_usage_is_one_line_and_status_2(devlet, config, tmp_path, arguments, named):
    finished = await devlet("run", f"--host-root={tmp_path}", *(each.format(config=config) for each in arguments))
    assert finished.status == 2
    assert [each for each in named if each not in finished.err] == []
    assert len(finished.err.splitlines()) == 1


async def test_program_answers_probes_and_serves_its_drivers_metrics(start_devlet, tmp_path):
    (tmp_path / "a.py").write_text(
        "import asyncio, devlet, prometheus_client\n"
        "async def count(driver):\n"
        "    prometheus_client.Counter('sheep', 'Sheep.').inc(3)\n"
        "    print('counted', flush=True)\n"
        "    await asyncio.Event().wait()\n"
        "class A(devlet.Driver):\n"
        "    name, programs = 'a.example.com', {'count': count}\n"
        "    def discover(self): return []\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--program=count", f"--host-root={tmp_path}", f"--listen=127.0.0.1:{port}"
    process = await start_devlet("run", f"{tmp_path}/a.py:A", *flags)
    assert await process.stdout.readline() == b"counted\n"

    assert await get(port, "/healthz") == (200, "ok\n")
    samples = [line for line in (await get(port, "/metrics"))[1].splitlines() if not line.startswith("#")]
    assert [line for line in samples if not line.startswith("process_")] == ["sheep_total 3.0"]
    assert sum(line.startswith("process_cpu_seconds_total") for line in samples) == 1
    process.terminate()
    assert await process.wait() == 0


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [("greet", 0, "hello from a.example.com"), ("fail", 1, "OSError: no"), ("gret", 2, "did you mean 'greet'")],
)
async def test_program_runs_in_place_of_the_agent(devlet, tmp_path, program, status, message):
    (tmp_path / "a.py").write_text(
        "import devlet\n"
        "async def fail(driver): raise OSError('no')\n"
        "class A(devlet.Driver):\n"
        "    name = 'a.example.com'\n"
        "    programs = {'greet': lambda driver: print('hello from', driver.name), 'fail': fail}\n"
        "    def discover(self): return []\n"
    )
    finished = await devlet("run", f"{tmp_path}/a.py:A", f"--program={program}", f"--host-root={tmp_path}")
    assert (finished.status, message in finished.out + finished.err) == (status, True)
    assert not (tmp_path / "var").exists()


async def test_nri_socket_must_be_an_absolute_path(devlet):
    done = await devlet("run", "mock", "--nri-socket", "nri.sock")
    assert done.status == 2
    assert "absolute" in done.err
