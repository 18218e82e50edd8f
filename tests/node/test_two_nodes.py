import pytest

from dev import harness

pytestmark = pytest.mark.cluster(NODES="2", SUITE="trixie")


def test_claim_takes_its_pod_to_the_node_that_has_the_device(cluster, namespace, driver, config):
    assert cluster.containerd == "1.7"
    assert all(node.path("/var/run/nri/nri.sock").is_socket() for node in cluster.nodes)
    cards = {"card": {"count": 1, "attributes": {"serial": "{node}"}}}
    settings = config({"type": "mock", "name": driver, "resources": cards})
    for node in cluster.nodes:
        cluster.start_agent("--config", settings, node=node)
    names = [node.name for node in cluster.nodes]

    namespace.apply(
        *(harness.claim(name, driver, cel=f"device.attributes['{driver}'].serial == '{name}'") for name in names)
    )
    namespace.run(*(harness.pod(name, claims=[name]) for name in names))

    for name in names:
        assert namespace.get("Pod", name)["spec"]["nodeName"] == name
        assert [result["pool"] for result in namespace.allocated(name)] == [name]
        assert namespace.env(name)["MOCK_CARD"] == "card-0"
