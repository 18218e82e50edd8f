"""One guest serves the whole run. Its kubelet is started only if a chosen test needs a cluster.

The agent is installed once, by `devlet manifests`, with CONFIG. Each test plugs in its own hardware, which is unplugged
again afterwards.
"""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dev import harness
from dev.harness.image import build_image
from tests.node.conftest import skipped_if_unavailable
from tests.vm.installed import config_text

NUMBERS = itertools.count()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(900, func_only=True))
            if "cluster" in item.fixturenames:
                item.add_marker(pytest.mark.kubelet)


@pytest.fixture(scope="session")
def lab(request, tmp_path_factory):
    logs = tmp_path_factory.mktemp("lab")
    with skipped_if_unavailable(), contextlib.ExitStack() as stack:
        cluster, images = None, []
        if any(item.get_closest_marker("kubelet") for item in request.session.items):
            images = [Path(os.environ.get("AGENT_ARCHIVE") or logs / "agent.tar")]
            # The kubelet looks at a pod whose container cannot start again only at its next sync.
            quick = "nodeStatusUpdateFrequency: 2s\nsyncFrequency: 10s"
            with ThreadPoolExecutor(1) as pool:
                built = pool.submit(build_image, *images)
                cluster = stack.enter_context(harness.start_cluster(logs, KUBELET_CONFIG=quick))
                built.result()
        guest = stack.enter_context(harness.start_guest(logs, cluster, images))
        # The manual's sound recipe mounts this folder, which a node has from its ALSA package.
        guest.shell("mkdir -p /usr/share/alsa; sync")
        yield guest, cluster


@pytest.fixture(scope="session")
def cluster(lab):
    return lab[1]


@pytest.fixture
def guest(lab):
    yield lab[0]
    lab[0].unplug_all()


@pytest.fixture(scope="session")
def agent(cluster, tmp_path_factory):
    config = tmp_path_factory.mktemp("install") / "devlet.yaml"
    config.write_text(config_text())
    install = harness.Install(cluster, "devlet")
    install.apply_manifests("--config", config)
    install.wait_ready()
    return install


@pytest.fixture
def namespace(cluster, guest, agent):
    namespace = harness.Namespace(cluster, f"test-{next(NUMBERS)}")
    yield namespace
    try:
        namespace.delete(*namespace.pods())
    finally:
        print(agent.describe())  # shown if the test failed


@pytest.fixture
def camera(guest):
    """The kernel's test camera, as video5, so that the recipe has to rename it."""
    guest.shell("modprobe vivid n_devs=1 node_types=0x1 vid_cap_nr=5; udevadm settle")


@pytest.fixture
def make_disk(tmp_path):
    """A file for `guest.plug_disk` that starts with the given text."""

    def make(text):
        path = tmp_path / f"{text}.img"
        path.write_bytes(text.encode().ljust(8 << 20, b"\0"))
        return path

    return make


@pytest.fixture
def virtual_functions(guest):
    """Two virtual functions of the SR-IOV card enp1s0: their interfaces' names by PCI address."""
    card = "/sys/class/net/enp1s0/device"
    guest.shell(f"ip link set enp1s0 up; echo 2 >{card}/sriov_numvfs")
    names = guest.wait_until(f"ls -d {card}/virtfn0/net/enp* {card}/virtfn1/net/enp*").split()
    addresses = guest.shell(f"readlink -e {card}/virtfn0 {card}/virtfn1").split()
    yield {Path(address).name: Path(name).name for address, name in zip(addresses, names, strict=True)}
    guest.shell(f"echo 0 >{card}/sriov_numvfs; ip address flush enp1s0")
