import threading

import pytest

from tests.boards import Boards, board


@pytest.fixture
def boards():
    """One exclusive device, so that everybody wants the same one."""
    return Boards([board("b0")])


@pytest.fixture
def gate():
    """A hook that waits on it hangs until the test sets it, or ends."""
    gate = threading.Event()
    yield gate
    gate.set()
