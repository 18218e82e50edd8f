"""The steps of a claim's life on the bench, which rules put together."""

import contextlib

from devlet.checker.bench import Bench
from devlet.checker.verdicts import Failed, NotApplicable
from devlet.kubelet.proto import dra_pb2 as dra
from devlet.kubelet.server import RpcError
from devlet.sim.controlplane.scheduler import Unschedulable
from devlet.sim.objects import ContainerConfig, Pod, Request, ResourceClaim
from devlet.sim.runtime.containers import CreateError


async def new_claim(bench: Bench, driver: str) -> ResourceClaim:
    """Allocated, and reserved for a pod."""
    request = Request(driver, parameters=bench.settings.parameters)
    claim = ResourceClaim(f"claim-{next(bench.numbers)}", "default", [request])
    bench.scheduler.create(claim)

    def allocated() -> bool:
        with contextlib.suppress(Unschedulable):
            bench.scheduler.allocate(claim)
        return bool(claim.results)

    await bench.soon(lambda: bench.scheduler.pools(driver), bench.settings.timeout * 2)
    if not await bench.soon(allocated, min(bench.settings.timeout, 2)):
        raise NotApplicable("it publishes no device that can be claimed")
    bench.pod(claims=[claim])
    return claim


def _pod_of(bench: Bench, claim: ResourceClaim) -> Pod:
    return next(pod for pod in bench.pods if claim in pod.claims)


async def prepared(bench: Bench, driver: str) -> tuple[ResourceClaim, list[dra.Device]]:
    claim = await new_claim(bench, driver)
    pod = _pod_of(bench, claim)
    await bench.kubelet.dra.prepare_pod(pod)
    return claim, [device for _, device in bench.kubelet.dra.devices(pod.containers[0])]


async def prepare(bench: Bench, driver: str, claim: ResourceClaim) -> list[dra.Device]:
    """The bare call. Any refusal is an `RpcError`."""
    answer = (await bench.kubelet.dra.prepare(driver, claim)).get(claim.uid)
    if answer is None or answer.error:
        raise RpcError("UNKNOWN", answer.error if answer else "the answer has no entry for the claim")
    return list(answer.devices)


async def unprepare(bench: Bench, driver: str, claim: ResourceClaim) -> None:
    answer = (await bench.kubelet.dra.unprepare(driver, claim)).get(claim.uid)
    if answer is None or answer.error:
        raise Failed(f"unprepare failed: {answer.error if answer else 'the answer has no entry for the claim'}")


def cdi_ids(devices: list[dra.Device]) -> list[str]:
    return sorted(id for device in devices for id in device.cdi_device_ids)


def container(bench: Bench, devices: list[dra.Device]) -> ContainerConfig:
    try:
        return bench.runtime.create([], cdi_ids(devices))
    except CreateError as error:
        raise Failed(str(error)) from None
