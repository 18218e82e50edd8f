"""A pod is refused at prepare if one of its containers could start before its attach while the agent is away."""

import pytest

import devlet
from devlet.plugins.dra.sandboxes.start_order import start_order_problem, waiver_annotation
from devlet.sim import PodFailure, Request

NAME = "marks.example.com"


class Marks(devlet.Driver):
    name = NAME
    apis = ("dra",)

    def discover(self):
        yield devlet.Device("mark", "mark", shares=4)

    def attach(self, allocation, sandbox):
        pass


def container(name, *uses):
    return {"name": name, "resources": {"claims": list(uses)}}


WHOLE = {"name": "net"}
LISTING, OTHER = container("listing", WHOLE), container("other")


def pod_object(containers, init=(), annotations=None, status=None):
    spec = {"containers": containers, "initContainers": init, "resourceClaims": [{**WHOLE, "resourceClaimName": "lan"}]}
    return {"metadata": {"annotations": annotations}, "spec": spec, "status": status or {}}


@pytest.mark.parametrize(
    ("pod", "blamed"),
    [
        (pod_object([LISTING]), None),
        (pod_object([LISTING, OTHER]), "other"),
        (pod_object([OTHER], init=[LISTING, OTHER]), None),
        (pod_object([LISTING], init=[OTHER, LISTING]), "other"),
        (pod_object([container("part", {**WHOLE, "request": "device"})]), None),
        (pod_object([container("part", {**WHOLE, "request": "gpu"})]), "part"),
        (pod_object([OTHER], annotations={waiver_annotation(NAME): "true"}), None),
        (pod_object([OTHER], status={"containerStatuses": [{"containerID": "containerd://1"}]}), None),
        (pod_object([OTHER], status={"containerStatuses": [{"name": "other"}]}), "other"),
    ],
)
def test_pod_must_list_the_claim_wherever_a_container_can_start_first(pod, blamed):
    problem = start_order_problem(pod, NAME, "lan", {"device"})
    assert (problem and problem.split()[1]) == blamed


def test_claim_from_a_template_or_for_a_limit_is_found_by_the_pods_status():
    templated = pod_object([LISTING], status={"resourceClaimStatuses": [{**WHOLE, "resourceClaimName": "made"}]})
    mappings = [{"containerName": "other", "requestName": "device"}]
    extended = {"extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings": mappings}}
    assert start_order_problem(templated, NAME, "made", {"device"}) is None
    assert start_order_problem(pod_object([OTHER], status=extended), NAME, "made", {"device"}) is None
    assert start_order_problem(pod_object([OTHER, LISTING], status=extended), NAME, "made", {"device"})


async def test_prepare_refuses_the_pod_before_any_container_starts(make_node):
    node = await make_node(nri=True)
    await node.start_agent(Marks)
    pod = node.create_pod(claims=[node.claim(Request(NAME), name="lan")])
    stored = pod_object([LISTING, OTHER])
    stored["metadata"] |= {"namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    node.api.objects["pods"].append(stored)
    with pytest.raises(PodFailure, match=r"FailedPrepareDynamicResources.*container other"):
        await node.sync_pod(pod)

    stored["metadata"]["annotations"] = {waiver_annotation(NAME): "true"}
    assert (await node.sync_pod(pod)).phase == "Running"
