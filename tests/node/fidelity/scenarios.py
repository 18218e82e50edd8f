"""The scenarios that are played on both the real and the simulated node.

Each takes a `Recorder`, whose steps act on one node and add what they saw to a transcript.
"""

from tests.node.fidelity.recorder import ContainerSpec


async def limit(node):
    await node.run("pod", ContainerSpec(limit=2), ContainerSpec("second", limit=1))
    await node.delete("pod")


async def init_container_reuse(node):
    await node.run("pod", ContainerSpec("setup", limit=1, init=True), ContainerSpec(limit=2))
    await node.delete("pod")


async def container_restart(node):
    await node.claim("claim", {"one": "c"})
    await node.run("pod", ContainerSpec(limit=1, claims=["claim"]))
    await node.restart_container("pod")
    await node.delete("pod")


async def claim_with_parameters(node):
    await node.claim("claim", {"one": "b"}, mode="fast")
    await node.run("pod", ContainerSpec(claims=["claim"]))
    await node.delete("pod")


async def container_names_one_of_two_requests(node):
    await node.claim("claim", {"left": "a", "right": "b"})
    await node.run(
        "pod", ContainerSpec(claims=["claim/right"]), ContainerSpec("whole", claims=["claim"]), ContainerSpec("without")
    )
    await node.delete("pod")


async def two_claims_in_one_pod(node):
    await node.claim("first", {"one": "a"})
    await node.claim("second", {"one": "b"}, mode="fast")
    await node.run("pod", ContainerSpec(claims=["first", "second"]))
    await node.delete("pod")


async def claim_shared_by_two_pods(node):
    await node.claim("claim", {"one": "a"})
    await node.run("first", ContainerSpec(claims=["claim"]))
    await node.run("second", ContainerSpec(claims=["claim"]))
    await node.delete("first")
    await node.delete("second")


async def failed_prepare(node):
    await node.claim("claim", {"one": "a"}, mode="broken")
    await node.fail_to_run("pod", ContainerSpec(claims=["claim"]))
    await node.delete("pod")


async def force_deletion(node):
    await node.claim("claim", {"one": "a"})
    await node.run("pod", ContainerSpec(limit=3, claims=["claim"]))
    await node.force_delete("pod")
    await node.run("next", ContainerSpec(limit=3))
    await node.delete("next")


async def kubelet_restart(node):
    await node.claim("claim", {"one": "c"})
    await node.run("before", ContainerSpec(limit=1, claims=["claim"]))
    await node.restart_kubelet()
    await node.claim("new", {"one": "b"})
    # The old claim is prepared again. With this gate, 1.34.3 then lists its device twice in both pods' status, which
    # the API server refuses, so that neither pod is seen to start or end. The simulator has no such fault.
    again = [] if node.has_gate("ResourceHealthStatus") else ["claim"]
    await node.run("after", ContainerSpec(limit=1, claims=["new", *again]))
    await node.delete("before")
    await node.delete("after")


TOGETHER = [
    limit,
    init_container_reuse,
    container_restart,
    claim_with_parameters,
    container_names_one_of_two_requests,
    two_claims_in_one_pod,
    claim_shared_by_two_pods,
    failed_prepare,
    force_deletion,
]
# This one runs alone and last, since the restart would show in every other scenario's transcript.
LAST = kubelet_restart
