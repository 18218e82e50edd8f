"""What a DRA driver publishes."""

from devlet.checker.bench import Bench
from devlet.checker.verdicts import Failed, NotApplicable, Rule, some


def _incomplete(bench: Bench, driver: str) -> list[str]:
    named = {item["spec"]["pool"]["name"] for item in bench.api.slices.select({"driver": driver})}
    return sorted(named - {pool.name for pool in bench.scheduler.pools(driver)})


def is_published(bench: Bench, driver: str) -> bool:
    return bool(bench.scheduler.pools(driver)) and not _incomplete(bench, driver)


async def valid_slices(bench: Bench, driver: str) -> str:
    await bench.soon(lambda: bench.api.slices.select({"driver": driver}) or bench.api.invalid_slices)
    await bench.soon(lambda: is_published(bench, driver) or bench.api.invalid_slices, min(bench.limit, 2))
    if bench.api.invalid_slices:
        raise Failed(f"the API server refused a slice: {bench.api.invalid_slices[0]}")
    if not (slices := bench.api.slices.select({"driver": driver})):
        # A controller may publish for a driver.
        unserved = some(list(bench.api.unserved))
        hint = f"; the pretend API server does not serve {unserved}" if unserved else ""
        raise NotApplicable(f"it published no slice in {bench.limit:g} s{hint}")
    return f"the API server accepted {len(slices)} slice{'s' * (len(slices) != 1)}"


async def complete_pools(bench: Bench, driver: str) -> str:
    if not await bench.soon(lambda: is_published(bench, driver)):
        raise Failed(
            f"pool {some(_incomplete(bench, driver))} has another number of slices than its resourceSliceCount, a name "
            "twice, a counter that is not defined, or another node's name"
        )
    return f"the scheduler sees {len(list(bench.scheduler.offered(driver)))} devices"


async def slices_return_after_wipe(bench: Bench, driver: str) -> str:
    await complete_pools(bench, driver)
    bench.api.slices.wipe({"driver": driver})
    if not await bench.soon(lambda: is_published(bench, driver)):
        raise Failed(f"{bench.limit:g} s after its slices were deleted, they were still missing")
    return "its deleted slices came back"


RULES = [
    Rule("valid-slices", "driver", valid_slices, "The devices in a refused slice cannot be claimed."),
    Rule("complete-pools", "driver", complete_pools, "The scheduler passes over the whole pool.", "valid-slices"),
    Rule(
        "slices-return-after-wipe",
        "driver",
        slices_return_after_wipe,
        "Every kubelet restart deletes the node's slices, and its devices then stay unschedulable.",
        "complete-pools",
        patience=2,  # the Go helper waits 30 s, and trusts its own writes for 60 s
    ),
]
