"""What only a running devlet shows: JSON fields, routes and metrics. The agent runs on a simulated node."""

import asyncio
import contextlib
import json
import logging
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import devlet
from devlet.agent import logs, probes
from devlet.checker.reports import as_json
from devlet.checker.rules import RULES
from devlet.checker.verdicts import Verdict
from devlet.drivers.computedomain.metrics import export
from devlet.system.tasks import cancel
from devlet.testing import Node, Request

# Their keys are the user's own.
_MAPPINGS = ("attributes", "capacity", "config", "env", "resources")
_LABELS_WITH_FIXED_VALUES = ("api", "kind", "result", "state", "status")


class Everything(devlet.Driver[None]):
    """It leaves no list of any report empty."""

    name = "surface.example.com"

    def discover(self) -> Iterator[devlet.Device | devlet.Skipped]:
        edits = devlet.Edits(device_nodes=["/dev/fuse"], mounts=[devlet.Mount("/opt/sdk")])
        yield from (devlet.Device(id, "board", edits=edits) for id in ("a", "b"))
        yield devlet.Skipped("c", "it is broken")

    def prepare(self, allocation: devlet.Allocation[None]) -> None: ...

    def attach(self, allocation: devlet.Allocation[None], sandbox: devlet.Sandbox) -> None: ...


def lines() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield from asyncio.run(_of_a_node(Path(folder)))
    yield from _check_report()
    yield from _log_line()


def _fields(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from () if key in _MAPPINGS else _fields(item, f"{path}.{key}")


async def _report(command: str, *arguments: str) -> list[str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith(("DEVLET_", "KUBE", "NODE_NAME"))}
    argv = (sys.executable, "-m", "devlet", command, *arguments, "-o", "json")
    process = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE, env=env)
    return list(_fields(json.loads((await process.communicate())[0]), f"json {command} "))


async def _get(port: int, path: str) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        return (await reader.read()).decode()


async def _routes(port: int) -> list[str]:
    candidates = set(re.findall(r'"(/\w+)"', Path(probes.__file__).read_text()))
    return [f"http GET {path}" for path in candidates if not (await _get(port, path)).startswith("HTTP/1.1 404")]


def _metrics(page: str) -> Iterator[str]:
    for name, kind in re.findall(r"^# TYPE (devlet_\w+) (\w+)", page, re.MULTILINE):
        yield f"metric {name} is a {kind}"
        for labels in re.findall(rf"^{name}(?:_count)?{{(.*)}}", page, re.MULTILINE):
            for label, value in re.findall(r'(\w+)="(.*?)"', labels):
                yield f"metric {name}{{{label}}}"
                # A write that failed has a series only once there has been one.
                if label in _LABELS_WITH_FIXED_VALUES and name != "devlet_slice_writes_total":
                    yield f"metric {name}{{{label}={value}}}"


async def _page_with_the_controllers_gauges(port: int) -> str:
    exporting = asyncio.create_task(export(Everything.name, {}))
    try:
        return await _get(port, "/metrics")
    finally:
        await cancel([exporting])


async def _of_a_node(folder: Path) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    async with Node(folder, nri=True) as node:
        node.nri.request_seconds = 20
        for path in ("/dev/fuse", "/opt/sdk/library"):
            node.machine.write(path)
        await node.start_agent(Everything, listen=("127.0.0.1", port))
        await node.run_pod(claims=[node.claim(Request(Everything.name))])
        root = f"--host-root={node.folder}"
        parts = await asyncio.gather(
            _report("status", root),
            _report("devices", root, f"--node-name={node.name}"),
            _report("devices", root, f"--node-name={node.name}", f"{__file__}:Everything"),
            _report("doctor", *node.flags()),
            _routes(port),
        )
        return [*(line for part in parts for line in part), *_metrics(await _page_with_the_controllers_gauges(port))]


def _check_report() -> Iterator[str]:
    yield from _fields(json.loads(as_json([Verdict(RULES["registers"], "passed", "")], "1.34.3")), "json check ")


def _log_line() -> Iterator[str]:
    record = logging.makeLogRecord({"levelname": "ERROR", "exc_info": (ValueError, ValueError(), None)})
    yield from _fields(json.loads(logs.JsonFormatter().format(record)), "json log ")
