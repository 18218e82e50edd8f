"""What is done on both nodes. Each scenario has a `Stage`, and each step adds what it saw to the stage's transcript."""

from tests.node.fidelity.stage import Box


async def limit(stage):
    await stage.run("pod", Box(limit=2), Box("second", limit=1))
    await stage.delete("pod")


async def init_container_reuse(stage):
    await stage.run("pod", Box("setup", limit=1, init=True), Box(limit=2))
    await stage.delete("pod")


async def container_restart(stage):
    await stage.claim("claim", {"one": "c"})
    await stage.run("pod", Box(limit=1, claims=["claim"]))
    await stage.restart_container("pod")
    await stage.delete("pod")


async def claim_with_parameters(stage):
    await stage.claim("claim", {"one": "b"}, mode="fast")
    await stage.run("pod", Box(claims=["claim"]))
    await stage.delete("pod")


async def container_names_one_of_two_requests(stage):
    await stage.claim("claim", {"left": "a", "right": "b"})
    await stage.run("pod", Box(claims=["claim/right"]), Box("whole", claims=["claim"]), Box("without"))
    await stage.delete("pod")


async def two_claims_in_one_pod(stage):
    await stage.claim("first", {"one": "a"})
    await stage.claim("second", {"one": "b"}, mode="fast")
    await stage.run("pod", Box(claims=["first", "second"]))
    await stage.delete("pod")


async def claim_shared_by_two_pods(stage):
    await stage.claim("claim", {"one": "a"})
    await stage.run("first", Box(claims=["claim"]))
    await stage.run("second", Box(claims=["claim"]))
    await stage.delete("first")
    await stage.delete("second")


async def failed_prepare(stage):
    await stage.claim("claim", {"one": "a"}, mode="broken")
    await stage.fail_to_run("pod", Box(claims=["claim"]))
    await stage.delete("pod")


async def force_deletion(stage):
    await stage.claim("claim", {"one": "a"})
    await stage.run("pod", Box(limit=3, claims=["claim"]))
    await stage.force_delete("pod")
    await stage.run("next", Box(limit=3))
    await stage.delete("next")


async def kubelet_restart(stage):
    await stage.claim("claim", {"one": "c"})
    await stage.run("before", Box(limit=1, claims=["claim"]))
    await stage.restart_kubelet()
    await stage.claim("new", {"one": "b"})
    # The old claim is prepared again. With this gate, 1.34.3 then lists its device twice in both pods' status, which
    # the API server refuses, so that neither pod is seen to start or end. The simulator has no such fault.
    again = [] if stage.has_gate("ResourceHealthStatus") else ["claim"]
    await stage.run("after", Box(limit=1, claims=["new", *again]))
    await stage.delete("before")
    await stage.delete("after")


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
# The restart would show in every other scenario's transcript.
LAST = kubelet_restart
