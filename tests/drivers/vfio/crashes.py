"""Kills a real agent process after each of its writes to sysfs. The simulator's tests and the guest's both run this."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
from dataclasses import replace

from devlet.agent.agent import Agent
from devlet.agent.options import Options, holds_dir
from devlet.config import load_config
from devlet.drivers.vfio import binding
from devlet.sim import SHORT_TIMING, PodFailure, Request

NAME = "vm.example.com"
RESOURCE = f"{NAME}/nic"
PREPARE_STEPS = ("noted", "override", "unbind", "bind")
STEPS = (*PREPARE_STEPS, "unbind vfio", "own override", "bind own", "old override")
_PATIENCE_SECONDS = 120


def _run_agent(config, options, last_step, write):
    write, steps = write or binding.write, iter(STEPS)

    def step_done():
        if last_step and next(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def write_and_count(*arguments, calls=itertools.count()):  # noqa: B008
        if not next(calls):
            step_done()
        write(*arguments)
        step_done()

    binding.write = write_and_count
    timing = replace(SHORT_TIMING, allocate_wait=_PATIENCE_SECONDS, prompt=_PATIENCE_SECONDS)
    asyncio.run(Agent(load_config(config), Options(**options, timing=timing), None).run(asyncio.Event()))


@contextlib.asynccontextmanager
async def agent_process(node, config, write=None, last_step=None):
    """An agent that is killed after `last_step`, or else at the end of the block. `write` stands in for the kernel."""
    # A fork of a process that has everything imported starts in a fraction of the time.
    context = multiprocessing.get_context("forkserver")
    lazy = ("drivers.vfio.driver", "plugins.dra.plugin", "kube.client", "kube.credentials", "kube.kubeconfig")
    context.set_forkserver_preload([__name__, *(f"devlet.{module}" for module in lazy)])
    options = {name: getattr(node.options(), name) for name in ("node_name", "host_root", "kubeconfig")}
    earlier = node.watcher.plugin(NAME)
    process = context.Process(target=_run_agent, args=(config, options, last_step, write))
    process.start()
    try:
        await node.until(lambda: node.watcher.plugin(NAME) not in (None, earlier), _PATIENCE_SECONDS)
        yield process
    finally:
        process.kill()
        process.join()


def is_free_for_others(node):
    """Whether the node's other drivers may give the function out."""
    try:
        return "pci/" not in node.path(f"{holds_dir(node.machine.kubelet_dir)}/{NAME}.json").read_text()
    except FileNotFoundError:  # The driver holds nothing.
        return True


async def crash_and_recover(node, config, api, step, observe, write=None):
    """One pod's life with a crash in it. `api` is limit, claim, or retried for a claim whose pod is kept.

    Returns what `observe` gave while the pod ran, or None if it never did, and what it gives at the end.
    """
    during = None

    async def until_free():
        await node.until(lambda: node.healthy(RESOURCE) and node.published(NAME), _PATIENCE_SECONDS)

    async with agent_process(node, config, write, step) as agent:
        await until_free()
        asks = {"limits": {RESOURCE: 1}} if api == "limit" else {"claims": [node.claim(Request(NAME))]}
        pod = node.create_pod(**asks)
        with contextlib.suppress(PodFailure):
            await node.sync_pod(pod)
            during = observe()
            await node.delete_pod(pod)
        await node.until(lambda: agent.exitcode == -signal.SIGKILL, _PATIENCE_SECONDS)
        await node.until(lambda: not node.healthy(RESOURCE))
    async with agent_process(node, config, write):
        if api == "retried":
            await node.sync_pod(pod)
            during = observe()
        if not pod.deleted:
            await node.delete_pod(pod)
        await node.until(lambda: is_free_for_others(node), _PATIENCE_SECONDS)
        after = observe()
        await until_free()
    await node.until(lambda: not node.healthy(RESOURCE))
    return during, after


CASES = [*itertools.product(("limit", "claim"), STEPS), *itertools.product(["retried"], PREPARE_STEPS)]
