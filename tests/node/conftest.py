"""Each worker has one real cluster. Each test has a namespace and a driver name of its own."""

import contextlib
import itertools
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.soak import journal
from dev.soak.rig import Rig
from devlet.agent.control import SOCKET_NAME
from devlet.kubelet.sockets import remove_dead

NUMBERS = itertools.count()


def pytest_collection_modifyitems(items):
    # The time limit is for the test alone: the first one's set-up may have to download Kubernetes.
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(240, func_only=True))  # A test's own mark comes first.


@contextlib.contextmanager
def skipped_if_unavailable():
    try:
        yield
    except harness.Unavailable as lack:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(lack))


@contextlib.contextmanager
def started(logs, **settings):
    # By default a change in devices takes up to 10 s to reach the Node, and nearly every test would wait for that.
    quick = {"KUBELET_CONFIG": "nodeStatusUpdateFrequency: 1s"}
    with skipped_if_unavailable(), harness.start_cluster(logs, **{**quick, **settings}) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with started(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    if own := request.node.get_closest_marker("cluster"):
        with started(tmp_path_factory.mktemp("own-cluster"), **own.kwargs) as cluster:
            yield cluster
    else:
        yield request.getfixturevalue("shared_cluster")


@pytest.fixture(scope="module")
def image(cluster, tmp_path_factory, worker_id):
    """Puts `harness.AGENT_IMAGE` on the nodes. The workers share one build. Returns its archive."""
    own = tmp_path_factory.getbasetemp()
    run = own if worker_id == "master" else own.parent
    archive = Path(os.environ.get("AGENT_ARCHIVE") or run / "agent.tar")
    with skipped_if_unavailable():
        harness.load_image(cluster.nodes, archive)
    return archive


@pytest.fixture
def node(cluster):
    return cluster.node


@pytest.fixture
def namespace(cluster):
    namespace = harness.Namespace(cluster, f"test-{next(NUMBERS)}")
    yield namespace
    try:
        # The pods go first: one with a claim cannot end without its driver.
        namespace.delete(*namespace.pods(), force=not all(agent.running for agent in cluster.agents))
    finally:
        print(cluster.describe_agents())  # shown if the test failed
        cluster.stop_agents()
        # A killed agent leaves its control socket. `devlet status` in a later test would report that driver as down.
        for node in cluster.nodes:
            for folder in node.path("/var/lib/kubelet/plugins").glob("*.example.com"):
                remove_dead(folder, SOCKET_NAME)
            for pattern in ("*.failure", "*.starts"):  # and so would its notes of failed starts and of crashes
                for note in node.path("/var/lib/kubelet/plugins/_devlet").glob(pattern):
                    note.unlink(missing_ok=True)


@pytest.fixture
def driver(namespace):
    """A driver name that no other test has, with a DeviceClass of the same name."""
    name = f"{namespace.name}.example.com"
    namespace.apply(harness.device_class(name))
    return name


@pytest.fixture
def install(cluster, image, namespace):
    """An installation of the test's own, which the test applies."""
    install = harness.Install(cluster, f"{namespace.name}-agent")
    yield install
    print(install.describe())  # shown if the test failed
    namespace.delete(*namespace.pods(), force=True)
    install.remove()


@pytest.fixture
def config(tmp_path):
    """Writes a config file with the given drivers."""

    def write(*drivers):
        path = tmp_path / "devlet.yaml"
        path.write_text(yaml.safe_dump({"drivers": list(drivers)}))
        return path

    return write


@pytest.fixture
def mock_config(config, driver):
    """Two `card`s to ask for by limit and two `chip`s to claim, so that the two APIs never want the same device."""
    return config({"type": "mock", "name": driver, "resources": {"card": {"count": 2}, "chip": {"count": 2}}})


@pytest.fixture
def run_both_ways(cluster, namespace, driver):
    """Runs the pods `limit-N` and `claim-N` on `mock_config`'s devices. Returns the ID that each container has."""

    def run(n):
        by_limit, by_claim = f"limit-{n}", f"claim-{n}"
        cluster.wait_allocatable(f"{driver}/card", 2)
        namespace.apply(harness.claim(by_claim, driver, cel=f"device.attributes['{driver}'].resource == 'chip'"))
        namespace.run(harness.pod(by_limit, limits={f"{driver}/card": 1}), harness.pod(by_claim, claims=[by_claim]))
        return {
            pod: namespace.exec(pod, f'test -c /dev/mock/${variable}; cat /dev/mock/${variable}; echo "${variable}"')
            for pod, variable in [(by_limit, "MOCK_CARD"), (by_claim, "MOCK_CHIP")]
        }

    return run


@pytest.fixture
def cdi_files(node, namespace):
    """The files on the node that the runtime reads for the named claim."""

    def find(claim):
        uid = namespace.get("ResourceClaim", claim)["metadata"]["uid"]
        return list(node.path("/var/run/cdi").glob(f"*{uid}*"))

    return find


@pytest.fixture
def plugin_sockets(node):
    """The host paths of all sockets that plugins have open for the kubelet."""

    def find():
        root = node.path("/")
        folders = [node.path(f"/var/lib/kubelet/{name}") for name in ("device-plugins", "plugins", "plugins_registry")]
        found = [path for folder in folders for path in folder.rglob("*") if path.is_socket()]
        return {f"/{path.relative_to(root)}" for path in found if path.name != "kubelet.sock"}

    return find


@pytest.fixture
def loop(tmp_path):
    """A free loop device and its file. Loop devices are the whole machine's, so only this one is touched."""
    backing = tmp_path / "disk.img"
    with backing.open("wb") as file:
        file.truncate(2**30)
    made = subprocess.run(["losetup", "--find", "--show", backing], capture_output=True, text=True)
    if made.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no loop device: {made.stderr}")
    try:
        yield made.stdout.strip(), backing
    finally:
        subprocess.run(["losetup", "--detach", made.stdout.strip()], check=True)


@pytest.fixture
def make_rig(cluster, namespace, driver):
    """The soak's driver with that many devices. The test fails if its journal shows one that was held twice."""
    rigs = []

    def make(count):
        rigs.append(Rig(cluster, driver, count))
        namespace.apply(rigs[-1].template())
        return rigs[-1]

    yield make
    for rig in rigs:
        assert journal.held_twice(rig.journal()) == []
