"""Opens one driver's ledger, and builds the objects of `devlet.core` around it.

The ledger is the database on the node that records which pod or claim holds which device. Both APIs allocate through
the objects built here, which is why they cannot give out the same device twice.

A missing ledger means either a first start or a ledger that someone deleted. After a deletion, devices may still need
their `release` hook, so this module also looks for traces that tell the two cases apart.
"""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple

from devlet.agent.options import Options, driver_dir, holds_dir
from devlet.config.entry import Entry
from devlet.core.admission import Admission
from devlet.core.device_nodes import with_hardware_names
from devlet.core.disk_check import follow_disk
from devlet.core.holds import HoldSummaries
from devlet.core.hooks import Hooks
from devlet.core.inventory import Inventory
from devlet.core.ledger import Ledger
from devlet.core.lifecycle import Lifecycle
from devlet.core.ownership import HardwareOwnership
from devlet.core.params import ParamsSchema
from devlet.core.preparing import PrepareRunner
from devlet.core.usage import DeviceUsage
from devlet.kubelet import checkpoints
from devlet.model.driver import Driver
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot, boot_id
from devlet.platform.tasks import in_thread, supervised


class Core(NamedTuple):
    """One driver's core objects. Only the agent sees them all, and it passes each plugin just those that it uses."""

    inventory: Inventory
    ledger: Ledger
    summaries: HoldSummaries
    ownership: HardwareOwnership
    usage: DeviceUsage
    admission: Admission
    params: ParamsSchema
    runner: PrepareRunner
    lifecycle: Lifecycle


def _has_traces_of_use(name: str, root: HostRoot, options: Options) -> bool:
    """True if devlet has given out the driver's devices on this node before, judging by files outside the ledger.

    Another plugin that served the same resources leaves none of these, so a migration counts as a first start.
    """
    links = f"{driver_dir(options.kubelet_dir, name)}/links"
    has_cdi_file = any(file.startswith(f"k8s.{name}-claim_") for file in names_in(root.path(options.cdi_dir)))
    if has_cdi_file or names_in(root.path(links)):
        return True
    # The kubelet's checkpoint keeps each response to Allocate, and devlet's responses name paths in `links`.
    file = root.path(options.device_plugin_dir) / checkpoints.DEVICE_CHECKPOINT
    entries = checkpoints.Checkpoint(file, checkpoints.parse_devices).read() or ()
    return any(f"{links}/".encode() in entry.answer for entry in entries)


@contextlib.asynccontextmanager
async def open_core(
    entry: Entry, driver: Driver[Any], hooks: Hooks, inventory: Inventory, root: HostRoot, options: Options
) -> AsyncIterator[Core]:
    summaries = HoldSummaries(root.path(holds_dir(options.kubelet_dir)), entry.name)
    folder = root.path(driver_dir(options.kubelet_dir, entry.name))

    def open_ledger() -> Ledger:
        existed = summaries.ran_before or _has_traces_of_use(entry.name, root, options)
        opened = Ledger(folder, boot_id(root), has_release_hook="release" in entry.traits.hooks, existed=existed)
        # The node's other drivers must learn which hardware is held, even if this driver's `discover` never succeeds.
        for record in opened.records.values():
            record.devices = tuple(with_hardware_names(record.devices, driver.host))
        return opened

    ledger: Ledger | None = None
    with contextlib.ExitStack() as stack:
        # The summary tells other drivers what this one holds. It must stay unless the ledger is known to be empty.
        stack.callback(
            lambda: summaries.close(leave_summary=ledger is None or not ledger.is_empty or bool(ledger.reserved))
        )
        ledger = await in_thread(open_ledger)
        stack.callback(ledger.close)
        inventory.allocations = ledger.records.keys()
        ownership = HardwareOwnership(inventory, ledger, summaries)
        usage = DeviceUsage(inventory, ledger, ownership, options.timing)
        admission = Admission(inventory, ledger, usage, ownership, options.timing)
        params = ParamsSchema(entry.driver)
        runner = PrepareRunner(driver, entry.traits, params, hooks, ledger, usage)
        lifecycle = Lifecycle(
            admission,
            runner,
            ledger,
            options.timing,
            withholding=usage.withholding,
            changed=usage.changed,
            rediscover=inventory.stale,
        )
        written_in = [folder, summaries.folder, *([root.path(options.cdi_dir)] if options.device_plugin_cdi else [])]
        check_disk = partial(follow_disk, ledger, usage.withholding, written_in, lifecycle.retry_now)
        async with supervised("checking the disk", check_disk, options.timing.first_retry):
            with inventory.changed.calling(admission.on_inventory_change):
                yield Core(inventory, ledger, summaries, ownership, usage, admission, params, runner, lifecycle)
