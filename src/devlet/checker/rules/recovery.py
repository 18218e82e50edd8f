"""What must last, or come back, while a claim is held."""

import asyncio
import contextlib

from devlet.checker.bench import Bench
from devlet.checker.claiming import cdi_ids, container, prepare, prepared
from devlet.checker.rules.claims import UNPREPARES
from devlet.checker.verdicts import Failed, NotApplicable, Rule
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import drahealth_pb2 as health
from devlet.kubelet.server import RpcError

_HEALTH_SECONDS = 30


async def health_is_resent(bench: Bench, driver: str) -> str:
    plugin = bench.watcher.plugin(driver)
    assert plugin is not None
    if bench.release.minor < 34 or not (service := bench.release.health_service(plugin.versions)):
        raise NotApplicable(f"a {bench.release} kubelet opens no health stream to it")
    claim, _ = await prepared(bench, driver)
    seen, seconds, loop = False, min(bench.limit, _HEALTH_SECONDS), asyncio.get_running_loop()
    with Client(bench.machine.path(plugin.endpoint)) as client:
        stream = client.stream(methods.WATCH_RESOURCES[service], health.NodeWatchResourcesRequest())
        try:
            async with asyncio.timeout(bench.settings.timeout) as limit, contextlib.aclosing(stream):
                async for message in stream:
                    await asyncio.sleep(0)  # a flood must not hold off the time limit
                    if entry := next((e for e in message.devices if e.device.device_name in claim.devices), None):
                        if seen:
                            return "a held device's health was sent again"
                        if bench.release.minor >= 35 and (own := entry.health_check_timeout_seconds) > 0:
                            if own > bench.limit:
                                raise NotApplicable(f"it makes health last {own} s, which is over the time limit")
                            seconds = own
                        seen = True
                        limit.reschedule(loop.time() + seconds)
            problem = "then the stream ended"
        except TimeoutError:
            problem = f"not again in {seconds:g} s"
        except RpcError as error:
            problem = f"then the stream failed: {error}"
    if not seen:
        raise NotApplicable("it reports no health for a held device")
    raise Failed(f"a held device's health was sent once, and {problem}")


async def unprepare_after_crash(bench: Bench, driver: str) -> str:
    await prepared(bench, driver)
    bench.api.claims.clear()
    await bench.crash()
    await bench.delete_pods()
    return "after a crash, it unprepared a claim that the API server no longer has"


async def cdi_back_after_reboot(bench: Bench, driver: str) -> str:
    claim, before = await prepared(bench, driver)
    await bench.crash(reboot=True)
    after = await prepare(bench, driver, claim)
    # Up to 1.36 the kubelet adds the new answer to the one that it stored, so both must resolve.
    container(bench, before + after if bench.release.minor <= 36 else after)
    return f"after a reboot and a new prepare, {len(cdi_ids(after))} CDI IDs resolved"


RULES = [
    Rule(
        "health-is-resent",
        "driver",
        health_is_resent,
        "After 30 s, pods show the device's health as Unknown.",
        UNPREPARES,
    ),
    Rule(
        "unprepare-after-crash",
        "driver",
        unprepare_after_crash,
        "After a forced deletion, the device is never given back.",
        UNPREPARES,
    ),
    Rule(
        "cdi-back-after-reboot",
        "driver",
        cdi_back_after_reboot,
        "A reboot empties /var/run/cdi, so the node's pods with claims do not come back.",
        "valid-cdi",
    ),
]
