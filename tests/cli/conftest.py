import asyncio
import contextlib
import os
import sys
from dataclasses import dataclass

import pytest


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
async def start_devlet():
    """Starts the real command. Whatever still runs at the end of the test is killed."""
    processes = []

    async def start(*arguments, env=None):
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("DEVLET_", "KUBE", "NODE_NAME"))}
        pipe = asyncio.subprocess.PIPE
        argv = [sys.executable, "-m", "devlet", *map(str, arguments)]
        processes.append(await asyncio.create_subprocess_exec(*argv, stdout=pipe, stderr=pipe, env=clean | (env or {})))
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@pytest.fixture
def devlet(start_devlet):
    async def run(*arguments, env=None):
        process = await start_devlet(*arguments, env=env)
        out, err = await process.communicate()
        return Finished(process.returncode, out.decode(), err.decode())

    return run
