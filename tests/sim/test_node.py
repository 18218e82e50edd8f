import asyncio
import sys

import pytest

import devlet
from devlet.model.errors import ConfigError
from devlet.sim import Request

CONFIG = "drivers: [{type: mock, name: gpu.example.com, resources: {gpu: {count: 2}}}]"


class Idle(devlet.Driver):
    name = "idle.example.com"

    def discover(self):
        return []


async def test_flags_point_a_real_process_at_the_node(make_node, tmp_path):
    node = await make_node(kubelet_dir="/var/lib/k0s/kubelet", cdi_dir="/var/lib/cdi")
    config = tmp_path / "devlet.yaml"
    config.write_text(CONFIG)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "devlet", "run", "--config", config, *node.flags()
    )
    try:
        await node.until(lambda: node.healthy("gpu.example.com/gpu") and node.published("gpu.example.com"))
        pod = await node.run_pod(claims=[node.claim(Request("gpu.example.com", count=2))])
        assert pod.main.env == {"MOCK_GPU": "gpu-0,gpu-1"}
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def test_agents_failure_to_start_is_raised_rather_than_waited_out(node):
    with pytest.raises(ConfigError, match="credentials"):
        await node.start_agent(Idle, api="dra", kubeconfig=None)
