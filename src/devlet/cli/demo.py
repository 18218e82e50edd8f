"""`devlet demo`: runs the real agent on a simulated node, and prints each step of a device's life cycle.

The driver below serves three pretend FPGAs, which are files in a temporary folder. The last step serves a pretend GPU
from a config alone. Every value that the demo prints is read back from the simulated kubelet, API server or files, so
the demo fails if the agent does. README.md quotes it.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.markup import escape

import devlet
from devlet.model.errors import Failure, explain
from devlet.model.quantity import quantity, spelled
from devlet.sim.controlplane.scheduler import Unschedulable
from devlet.sim.node import Node
from devlet.sim.objects import Pod, PodFailure, Request
from devlet.sim.release import CAPACITY

BOARDS = {"fpga0": "small", "fpga1": "large", "fpga2": "large"}
RESOURCE = "fpga.example.com/board"

GPU_DRIVER = "gpu.example.com"
GPU_CONFIG = f"drivers: [{{type: gpu, name: {GPU_DRIVER}, resources: {{gpu: {{shares: 4}}}}}}]"
_KFD_NODE = "/sys/class/kfd/kfd/topology/nodes/1"
# The least that a kernel shows of one AMD GPU. Unlike NVIDIA's, it needs no library.
GPU_FILES = {
    f"{_KFD_NODE}/properties": "simd_count 416\ndevice_id 29711\nlocation_id 768\ndrm_render_minor 128\n",
    f"{_KFD_NODE}/mem_banks/0/properties": f"size_in_bytes {64 << 30}\n",
    "/dev/kfd": "",
    "/dev/dri/renderD128": "",
}


@dataclass
class Params:
    bitstream: Literal["idle", "fft"] = "idle"


class Fpga(devlet.Driver[Params]):
    name = "fpga.example.com"

    def discover(self) -> Iterator[devlet.Device]:
        for board in sorted(self.host.path("/sys/class/fpga").iterdir()):
            edits = devlet.Edits(device_nodes=[f"/dev/{board.name}"])
            yield devlet.Device(board.name, "board", attributes={"model": (board / "model").read_text()}, edits=edits)

    def prepare(self, allocation: devlet.Allocation[Params]) -> devlet.Edits:
        self._flash(allocation, allocation.params.bitstream)
        return devlet.Edits(env={"FPGA_BITSTREAM": allocation.params.bitstream})

    def release(self, allocation: devlet.Allocation[Params]) -> None:
        self._flash(allocation, "blank")

    def _flash(self, allocation: devlet.Allocation[Params], bitstream: str) -> None:
        for device in allocation.exclusive:
            self.host.path(f"/sys/class/fpga/{device.id}/bitstream").write_text(bitstream)


class _Tour:
    def __init__(self, node: Node, console: Console) -> None:
        self._node = node
        self._console = console

    async def run(self) -> None:
        await self._publish()
        pods = [await self._serve_a_limit(), await self._serve_a_claim()]
        await self._restart_the_kubelet(pods)
        await self._release(pods)
        await self._share_a_gpu()

    def _step(self, title: str) -> None:
        self._console.print(f"\n[bold]{escape(title)}[/]")

    def _fact(self, label: str, value: str) -> None:
        self._console.print(f"   [dim]{label:<16}[/][cyan]{escape(value)}[/]")

    def _bitstreams(self) -> dict[str, str]:
        return {board: self._node.path(f"/sys/class/fpga/{board}/bitstream").read_text() for board in BOARDS}

    def _show_boards(self) -> None:
        self._fact("boards hold", ", ".join(f"{board}: {held}" for board, held in self._bitstreams().items()))

    def _show_offers(self) -> None:
        plugins, published = self._node.device_plugins, self._node.published(Fpga.name)
        self._fact("device plugin", f"{RESOURCE}: {', '.join(plugins.devices[RESOURCE])}")
        models = [f"{name} ({device['attributes']['model']['string']})" for name, device in published.items()]
        self._fact("DRA slices", ", ".join(models))

    def _show_container(self, pod: Pod) -> None:
        variables = [f"{name}={value}" for name, value in pod.main.env.items()]
        self._fact("container gets", ", ".join([*pod.main.device_nodes, *variables]))

    async def _publish(self) -> None:
        self._step("1. One driver offers its devices through both of the kubelet's APIs")
        for board, model in BOARDS.items():
            self._node.machine.write(f"/dev/{board}")
            self._node.machine.write(f"/sys/class/fpga/{board}/model", model)
            self._node.machine.write(f"/sys/class/fpga/{board}/bitstream", "blank")
        await self._node.start_agent(Fpga)
        self._show_offers()

    async def _serve_a_limit(self) -> Pod:
        self._step(f"2. A pod sets the limit {RESOURCE}: 1")
        pod = await self._node.run_pod("by-limit", limits={RESOURCE: 1})
        self._show_container(pod)
        await self._node.until(lambda: len(self._node.published(Fpga.name)) == len(BOARDS) - 1)
        self._fact("left for claims", ", ".join(self._node.published(Fpga.name)))
        return pod

    async def _serve_a_claim(self) -> Pod:
        self._step("3. A pod claims a large board, with the parameter bitstream: fft")
        request = Request(Fpga.name, attributes={"model": "large"}, parameters={"bitstream": "fft"})
        pod = await self._node.run_pod("by-claim", claims=[self._node.claim(request)])
        self._show_container(pod)
        self._show_boards()
        return pod

    async def _restart_the_kubelet(self, pods: list[Pod]) -> None:
        node = self._node
        self._step("4. The kubelet restarts, which deletes the plugin's socket and the slices")
        began = time.monotonic()
        await node.restart_kubelet()
        await node.until(lambda: node.device_plugins.devices[RESOURCE] and node.published(Fpga.name))
        self._fact("both are back", f"after {time.monotonic() - began:.2f} s")
        self._fact("pods", ", ".join(f"{pod.name}: {pod.phase}" for pod in pods))
        self._show_boards()

    async def _release(self, pods: list[Pod]) -> None:
        node = self._node
        self._step("5. The pods are deleted, and the driver's release hook wipes their boards")
        cdi_files = len(node.cdi_files())
        for pod in pods:
            await node.delete_pod(pod)
        await node.until(lambda: set(self._bitstreams().values()) == {"blank"})
        await node.until(lambda: len(node.healthy(RESOURCE)) == len(node.published(Fpga.name)) == len(BOARDS))
        self._show_boards()
        self._fact("CDI files", f"{cdi_files} before, {len(node.cdi_files())} now")
        self._show_offers()

    async def _share_a_gpu(self) -> None:
        node, resource = self._node, f"{GPU_DRIVER}/gpu"
        self._step("6. With no code, a limit and a claim for 24Gi share one 64Gi GPU")
        for path, text in {**GPU_FILES, "/etc/devlet.yaml": GPU_CONFIG}.items():
            node.machine.write(path, text)
        await node.stop_agent()
        await node.start_agent_from(node.path("/etc/devlet.yaml"))
        self._fact("config", GPU_CONFIG)
        shares = len(node.healthy(resource))
        by_limit = await node.run_pod("gpu-by-limit", limits={resource: 1})
        claim = node.claim(Request(GPU_DRIVER, capacity={"memory": "24Gi"}))
        by_claim = await node.run_pod("gpu-by-claim", claims=[claim])
        await node.until(lambda: len(node.healthy(resource)) < shares)
        self._fact("limit gets", ", ".join(sorted(by_limit.main.device_nodes)))
        [result] = claim.status["allocation"]["devices"]["results"]
        memory = spelled(quantity(result["consumedCapacity"]["memory"]))
        self._fact("claim gets", f"{', '.join(sorted(by_claim.main.device_nodes))}, and counts as {memory}")
        # The kubelet's list still has the share that the limit holds.
        self._fact("left for limits", f"{len(node.healthy(resource)) - 1} of {shares} shares")


async def _run(folder: Path, console: Console) -> None:
    async with Node(folder, gates={CAPACITY: True}) as node:
        console.print(f"The real devlet agent, on a simulated Kubernetes {node.api.release} node with pretend FPGAs.")
        await _Tour(node, console).run()


def demo() -> None:
    console = Console(highlight=False, soft_wrap=True)
    began = time.monotonic()
    # The demo restarts the kubelet on purpose, so the agent's warnings about that would only distract.
    log = logging.getLogger("devlet")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory(prefix="devlet-demo-") as folder:
            asyncio.run(_run(Path(folder), console))
    except (OSError, PodFailure, Unschedulable) as error:
        raise Failure(f"the demo failed: {explain(error)}") from error
    finally:
        log.setLevel(level)
    console.print(f"\n[green]Done[/] in {time.monotonic() - began:.1f} s. To serve a driver of your own:")
    console.print("   devlet run FILE.py:Class")
