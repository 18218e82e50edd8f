"""A claim's author must not be able to keep an exec driver's devices from others."""

import json
from dataclasses import replace

import pytest

from devlet.config import load_config
from devlet.core.state import STATE_BYTES_LIMIT
from devlet.sim import SHORT_TIMING, PodFailure
from devlet.sim.objects import Request
from devlet.sim.release import BINDING
from tests.core.ledger_files import command
from tests.drivers.exec.scripts import NAME


@pytest.mark.parametrize("parameters", [{"bitstream": "none"}, {"overclock": True}])
async def test_parameters_refused_before_binding_run_no_hook_and_withhold_nothing(make_node, script, parameters):
    node = await make_node(gates={BINDING: True})
    schema = {"properties": {"bitstream": {"enum": ["fft"]}, "overclock": {}}}
    [entry] = load_config(script.write(parameters=schema, classOnly=["overclock"], prepareBeforeBinding=True))
    await node.start_agent(entry, timing=replace(SHORT_TIMING, first_pause=30, longest_pause=300))
    with pytest.raises(PodFailure, match=r"FailedScheduling.*bad parameters"):
        await node.run_pod(claims=[node.claim(Request(NAME, parameters=parameters))])

    assert (len(node.published(NAME)), script.inputs("release")) == (2, [])
    await node.run_pod(claims=[node.claim(Request(NAME, parameters={"bitstream": "fft"}))])


async def test_parameters_that_would_fill_the_state_do_not_block_the_release(node, script):
    [entry] = load_config(script.write(prepare='echo done > "$DEVLET_STATE/flashed"', parameters={}))
    await node.start_agent(entry)
    pod = node.create_pod(claims=[claim := node.claim(Request(NAME, parameters={}))])
    # A claim may have 32 configs of 10 KiB each, which are merged.
    merged = {f"k{n}": "x" * 10_000 for n in range(26)} | {"last": ""}
    merged["last"] = "x" * (STATE_BYTES_LIMIT - len(json.dumps({"params": merged})))
    claim.status["allocation"]["devices"]["config"] = [
        {"source": "FromClaim", "opaque": {"driver": NAME, "parameters": {key: text}}} for key, text in merged.items()
    ]
    with pytest.raises(PodFailure) as refused:
        await node.sync_pod(pod)

    await node.delete_pod(pod)
    assert len(script.inputs("release")) == 1
    assert "bad parameters" in str(refused.value)


async def test_clear_leaves_no_state_for_the_claims_next_allocation(node, script):
    # A subfolder does not fit the ledger, so the state stays in its folder.
    release = 'echo old > "$DEVLET_STATE/step"; mkdir -p "$DEVLET_STATE/sub"; exit 65'
    [entry] = load_config(script.write(release=release))
    await node.start_agent(entry, timing=replace(SHORT_TIMING, first_retry=60, slowest_retry=60))
    pod = await node.run_pod(claims=[node.claim(Request(NAME, devices=["a"]))])
    with pytest.raises(PodFailure):
        await node.delete_pod(pod)
    folder = node.path(f"/var/lib/kubelet/plugins/{NAME}/data/exec/state")
    assert any(folder.iterdir())

    await command(node, "clear", device="a")
    await node.delete_pod(pod)
    assert not any(folder.iterdir())
