import pytest

from devlet.platform.files import FileLock
from tests.boards import no_new_threads


async def test_lock_is_freed_by_close_after_its_waiting_thread_failed_to_start(tmp_path):
    first, second = FileLock(tmp_path / "lock"), FileLock(tmp_path / "lock")
    with no_new_threads(), pytest.raises(RuntimeError):
        await first.acquire()
    assert first.try_acquire()

    first.close()

    assert second.try_acquire()
    second.close()
