"""One driver's core objects, wired as the agent does it, with no kubelet and no API server."""

import contextlib
import time
from types import SimpleNamespace

import devlet
from devlet.core.admission import Admission
from devlet.core.holds import HoldSummaries
from devlet.core.hooks import Hooks
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.ownership import HardwareOwnership
from devlet.core.params import ParamsSchema
from devlet.core.preparing import PrepareRunner
from devlet.core.record import DevicePluginDetails, DraDetails, Record
from devlet.core.timing import Timing
from devlet.core.usage import DeviceUsage
from devlet.model.driver import DriverTraits

TIMING = Timing(first_retry=0.001)


class Steered(devlet.Driver):
    """A test sets `devices`, and may replace what the hooks do."""

    devices = ()
    host = None

    async def discover(self):
        return self.devices

    async def on_prepare(self, allocation):
        pass

    async def on_release(self, allocation):
        pass

    async def prepare(self, allocation):
        await self.on_prepare(allocation)

    async def release(self, allocation):
        await self.on_release(allocation)


def claim(name, *devices):
    details = DraDetails(claim=devlet.Claim("default", name, name))
    return Record(id=name, api="dra", slots={f"{id}/{name}": id for id in devices}, dra=details)


def pod(name, *devices):
    details = DevicePluginDetails(resource="example.com/board")
    return Record(id=name, api="device-plugin", slots={f"{id}/{name}": id for id in devices}, device_plugin=details)


def within(seconds):
    return time.monotonic() + seconds


@contextlib.asynccontextmanager
async def running_core(folder, name, devices):
    """Drivers with the same `folder` are on one node. No task follows the others' holds: only a grant reads them."""
    driver, hooks = Steered(), Hooks()
    driver.devices = devices
    (folder / name).mkdir()
    with (
        contextlib.closing(HoldSummaries(folder / "holds", name)) as summaries,
        contextlib.closing(Ledger(folder / name, "boot-1", has_release_hook=True)) as ledger,
    ):
        inventory = Inventory(driver, hooks, TIMING)
        ownership = HardwareOwnership(inventory, ledger, summaries)
        usage = DeviceUsage(inventory, ledger, ownership, TIMING)
        admission = Admission(inventory, ledger, usage, ownership, TIMING)
        runner = PrepareRunner(driver, DriverTraits.of(Steered), ParamsSchema(Steered), hooks, ledger, usage)
        lifecycle = Lifecycle(
            admission,
            runner,
            ledger,
            TIMING,
            withholding=usage.withholding,
            changed=usage.changed,
            rediscover=inventory.stale,
        )
        await inventory.refresh()
        await admission.open()
        try:
            yield SimpleNamespace(
                driver=driver,
                summaries=summaries,
                ledger=ledger,
                inventory=inventory,
                ownership=ownership,
                usage=usage,
                admission=admission,
                lifecycle=lifecycle,
            )
        finally:
            await lifecycle.close()
