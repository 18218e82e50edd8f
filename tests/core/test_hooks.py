import pytest

from devlet.core.hooks import Hooks
from tests.boards import no_new_threads


async def test_hook_whose_thread_cannot_start_does_not_count_as_running():
    hooks, idle = Hooks(), []
    with no_new_threads(), pytest.raises(RuntimeError):
        await hooks.call(lambda: None, on_device=True)

    hooks.when_idle(lambda: idle.append(True))

    assert idle
