import pytest

from devlet.drivers.computedomain import controller, daemon, loops, mesh, node_labeler, supervisor
from tests.drivers.computedomain.cluster import Cluster


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(controller, "_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(loops, "_UNAUTHORIZED_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(mesh, "_SLOWEST_RETRY_SECONDS", 0.05)
    for module in (controller, daemon, node_labeler):
        monkeypatch.setattr(module, "_RETRY_SECONDS", 0.02)
    for module in (mesh, supervisor):
        monkeypatch.setattr(module, "_FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "_PAUSE_WHILE_UNREADY_SECONDS", 0.02)


@pytest.fixture
async def cluster(tmp_path, tidy_loop):
    cluster = Cluster(tmp_path)
    yield cluster
    await cluster.tasks.stop()


@pytest.fixture
async def running(cluster):
    """With its controller, and a daemon wherever a DaemonSet wants one."""
    cluster.start_controller()
    cluster.tasks.start(cluster.run_daemon_sets())
    return cluster
