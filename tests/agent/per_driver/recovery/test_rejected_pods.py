import pytest

from devlet.agent.per_driver.recovery.rejected_pods import lacking_resource

REPLICA_SET = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "controller": True}
UNHEALTHY = "no healthy devices present; cannot allocate unhealthy devices a.io/x.y"


def pod(cause=UNHEALTHY, owner=REPLICA_SET, **status):
    message = f"Pod was rejected: Allocate failed due to {cause}, which is unexpected"
    return {
        "metadata": {"ownerReferences": [owner]} if owner else {},
        "status": {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message, **status},
    }


@pytest.mark.parametrize(
    "rejected",
    [
        pod(),
        pod("cannot allocate unregistered device a.io/x.y"),
        pod("previously allocated devices are no longer healthy; cannot allocate unhealthy devices a.io/x.y"),
        pod("requested number of devices unavailable for a.io/x.y. Requested: 1, Available: 0"),
        pod(reason="OutOfa.io/x.y"),
    ],
)
def test_each_of_the_kubelets_refusals_gives_its_resource(rejected):
    assert lacking_resource(rejected) == "a.io/x.y"


@pytest.mark.parametrize(
    "kept",
    [
        pod(owner=None),
        pod(owner={"apiVersion": "batch/v1", "kind": "Job", "controller": True}),
        pod(owner={**REPLICA_SET, "controller": False}),
        pod(phase="Running"),
        pod(reason="Evicted"),
        pod(f"rpc error: code = Unknown desc = Allocate failed due to {UNHEALTHY}"),
        {"metadata": {"ownerReferences": [REPLICA_SET]}, "status": {"phase": "Failed"}},
    ],
)
def test_other_pods_are_kept(kept):
    assert lacking_resource(kept) is None
