"""The rules for what a DRA driver must keep up or restore while a pod holds a claim.

The kubelet forgets a device's health unless it is sent again. It may ask to unprepare a claim after the driver has
crashed and the claim has been deleted. After a reboot it prepares the claim again, and the CDI files have gone by then.
"""

import asyncio
import contextlib

from devlet.checker.node import SimulatedNode
from devlet.checker.rules.claims import UNPREPARES, cdi_ids, create_container, new_prepared_claim, prepare
from devlet.checker.rules.rule import Rule
from devlet.checker.verdicts import Failed, NotApplicable
from devlet.kubelet import methods
from devlet.kubelet.client import Client
from devlet.kubelet.proto import drahealth_pb2 as health
from devlet.kubelet.server import RpcError

# The kubelet shows a device's health as Unknown this long after it last received it (pkg/kubelet/cm/dra).
_HEALTH_SECONDS = 30


async def health_is_resent(node: SimulatedNode, driver: str) -> str:
    plugin = node.watcher.plugin(driver)
    assert plugin is not None
    if node.release.minor < 34 or not (service := node.release.health_service(plugin.versions)):
        raise NotApplicable(f"a {node.release} kubelet opens no health stream to it")
    claim, _ = await new_prepared_claim(node, driver)
    seen, seconds, loop = False, min(node.timeout, _HEALTH_SECONDS), asyncio.get_running_loop()
    with Client(node.machine.path(plugin.endpoint)) as client:
        stream = client.stream(methods.WATCH_RESOURCES[service], health.NodeWatchResourcesRequest())
        try:
            # The first report must come within --timeout. The second gets `seconds`, as it would from the kubelet.
            async with asyncio.timeout(node.settings.timeout) as limit, contextlib.aclosing(stream):
                async for message in stream:
                    await asyncio.sleep(0)  # Lets the timeout fire even during a flood of messages.
                    if entry := next((e for e in message.devices if e.device.device_name in claim.devices), None):
                        if seen:
                            return "a held device's health was sent again"
                        if node.release.minor >= 35 and (own := entry.health_check_timeout_seconds) > 0:
                            if own > node.timeout:
                                raise NotApplicable(f"its health is valid for {own} s, which is over the time limit")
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


async def unprepare_after_crash(node: SimulatedNode, driver: str) -> str:
    await new_prepared_claim(node, driver)
    node.api.claims.clear()
    await node.crash_plugin()  # This also starts the plugin again.
    await node.delete_pods()  # This raises, and so fails the rule, unless the plugin unprepares each claim.
    return "after a crash, it unprepared a claim that the API server no longer has"


async def cdi_back_after_reboot(node: SimulatedNode, driver: str) -> str:
    claim, before = await new_prepared_claim(node, driver)
    await node.crash_plugin(reboot=True)
    after = await prepare(node, driver, claim)
    # Up to 1.36 the kubelet adds the new answer to the one that it stored, so both must resolve.
    create_container(node, before + after if node.release.minor <= 36 else after)
    return f"after a reboot and a new prepare, {len(cdi_ids(after))} CDI IDs resolved"


RULES = [
    Rule(
        name="health-is-resent",
        scope="driver",
        test=health_is_resent,
        effect="After 30 s, pods show the device's health as Unknown.",
        needs=UNPREPARES,
    ),
    Rule(
        name="unprepare-after-crash",
        scope="driver",
        test=unprepare_after_crash,
        effect="After a forced deletion, the device is never released.",
        needs=UNPREPARES,
    ),
    Rule(
        name="cdi-back-after-reboot",
        scope="driver",
        test=cdi_back_after_reboot,
        effect="A reboot empties /var/run/cdi, so the node's pods with claims do not come back.",
        needs="valid-cdi",
    ),
]
