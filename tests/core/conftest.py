import contextlib
import itertools
import shutil

import pytest

from tests.core.ledger_files import SAMPLE
from tests.core.wiring import running_core


@pytest.fixture
def sample(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "ledger.db")
    return tmp_path


@pytest.fixture
async def start_core(tmp_path, tidy_loop):
    """`await start_core(*devices)` starts one more driver's core on the test's node."""
    names = (f"driver-{number}" for number in itertools.count())
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *devices: stack.enter_async_context(running_core(tmp_path, next(names), devices))
