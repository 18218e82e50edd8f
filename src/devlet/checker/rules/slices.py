"""The rules for the ResourceSlices in which a DRA driver publishes its devices.

The API server must accept them, and the scheduler uses a pool only if it has all of that pool's slices. A kubelet that
starts deletes every slice of its node (pkg/kubelet/cm/dra/plugin), so it is not enough to publish them once.
"""

from devlet.checker.node import SimulatedNode
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable, short_list


def _incomplete(node: SimulatedNode, driver: str) -> list[str]:
    named = {item["spec"]["pool"]["name"] for item in node.api.slices.select({"driver": driver})}
    return sorted(named - {pool.name for pool in node.scheduler.pools(driver)})


def _is_published(node: SimulatedNode, driver: str) -> bool:
    return bool(node.scheduler.pools(driver)) and not _incomplete(node, driver)


async def valid_slices(node: SimulatedNode, driver: str) -> str:
    await node.wait_until(lambda: node.api.slices.select({"driver": driver}) or node.api.invalid_slices)
    await node.wait_until(lambda: _is_published(node, driver) or node.api.invalid_slices, min(node.timeout, 2))
    if node.api.invalid_slices:
        raise Failed(f"the API server refused a slice: {node.api.invalid_slices[0]}")
    if not (slices := node.api.slices.select({"driver": driver})):
        # This is no failure, because a separate controller may publish the driver's slices.
        unserved = short_list(list(node.api.unserved))
        hint = f"; the simulated API server does not serve {unserved}" if unserved else ""
        raise NotApplicable(f"it published no slice in {node.timeout:g} s{hint}")
    return f"the API server accepted {len(slices)} slice{'s' * (len(slices) != 1)}"


async def complete_pools(node: SimulatedNode, driver: str) -> str:
    if not await node.wait_until(lambda: _is_published(node, driver)):
        raise Failed(
            f"pool {short_list(_incomplete(node, driver))} is incomplete or invalid: its number of slices differs from "
            "resourceSliceCount, or it has a name twice, an undefined counter, or another node's name"
        )
    return f"the scheduler sees {len(list(node.scheduler.offered(driver)))} devices"


async def slices_return_after_wipe(node: SimulatedNode, driver: str) -> str:
    await complete_pools(node, driver)
    node.api.slices.wipe({"driver": driver})
    if not await node.wait_until(lambda: _is_published(node, driver)):
        raise Failed(f"{node.timeout:g} s after its slices were deleted, they were still missing")
    return "its deleted slices came back"


RULES = [
    Rule("valid-slices", "driver", valid_slices, "The devices in a refused slice cannot be claimed."),
    Rule("complete-pools", "driver", complete_pools, "The scheduler ignores every device of the pool.", "valid-slices"),
    Rule(
        "slices-return-after-wipe",
        "driver",
        slices_return_after_wipe,
        "Every kubelet restart deletes the node's slices, and its devices then stay unschedulable.",
        "complete-pools",
        timeout_factor=2,  # The Go helper waits 30 s, and trusts its own writes for 60 s.
    ),
]
