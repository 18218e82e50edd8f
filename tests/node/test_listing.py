"""A list of pod resources can make the kubelet give another plugin's device to two pods, so the agent seldom lists."""

import re

import pytest

from dev import harness
from dev.soak.rig import APIS, FOREVER, hold


@pytest.mark.slow
def test_nothing_is_listed_while_the_holders_run(cluster, node, namespace, make_rig):
    def requests():
        metrics = cluster.api.request("GET", f"/api/v1/nodes/{node.name}/proxy/metrics")
        return sum(map(int, re.findall(r"^kubelet_pod_resources_endpoint_requests_total\S* (\d+)$", metrics, re.M)))

    rig = make_rig(2)
    agent = rig.start_agent()
    cluster.wait_allocatable(rig.resource, 2)
    at_first = requests()
    for api in APIS:
        rig.run(namespace, rig.pod(api, api, hold(FOREVER)))
    before = requests()
    assert before > at_first, "the metric counts the list that Allocate makes"

    namespace.run(harness.pod("unrelated"))
    namespace.delete("unrelated")
    agent.terminate()
    agent.start()
    namespace.run(harness.pod("another"))

    assert requests() == before
