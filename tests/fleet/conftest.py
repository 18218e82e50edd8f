import datetime

import pytest

from devlet.kube import reports
from devlet.kube.client import Client
from devlet.kube.credentials import Credentials
from tests.cli.conftest import devlet, start_devlet  # noqa: F401
from tests.fleet.control_plane import NAMESPACE, ControlPlane


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    for name in ("remote._POLL_SECONDS", "drain._POLL_SECONDS", "drain._RETRY_SECONDS"):
        monkeypatch.setattr(f"devlet.fleet.{name}", 0.01)


@pytest.fixture
def plane(node):
    return ControlPlane(node.api)


@pytest.fixture
async def client(node, plane):
    client = Client(Credentials(str(node.api.kubeconfig)))
    yield client
    await client.close()


@pytest.fixture
def write_report(plane):
    """Writes a Lease as an agent would. `packed` replaces the annotation's text."""

    def write(node, *drivers, age=0, packed=None, **fields):
        destination = reports.Destination(NAMESPACE, "devlet")
        packed = packed or reports.pack(reports.Report("run", drivers=list(drivers), **fields))
        renewed = datetime.datetime.now(datetime.UTC) - datetime.timedelta(seconds=age)
        metadata = {"name": destination.lease_name(node), "labels": destination.labels(node)}
        plane.nodes.setdefault(node, "Ready")
        plane.patch(
            metadata["name"],
            {
                "metadata": {**metadata, "annotations": {reports.REPORT_ANNOTATION: packed}},
                "spec": {"renewTime": renewed.isoformat(), "leaseDurationSeconds": 600},
            },
        )

    return write
