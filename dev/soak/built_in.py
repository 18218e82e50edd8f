"""The `host` and `gpu` drivers, with the soak's locks and journal added to their prepare and release.

Without a line for each hook, the soak could not tell when a device was released, or whether it was at all.
"""

from typing import Any

import devlet
from dev.soak.driver import work
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.host import HostDevices


def _work(driver: devlet.Driver[Any], hook: str, allocation: devlet.Allocation[Any]) -> None:
    # The journal is in the folder of the soak's own driver, whose name ends this entry's.
    folder = driver.host.directory.replace(driver.name, driver.name.partition(".")[2])
    work(driver.host.path(folder), hook, allocation.id, [device.id for device in allocation.devices])


class Host(HostDevices[None]):
    def prepare(self, allocation: devlet.Allocation[None]) -> None:
        _work(self, "prepare", allocation)

    def release(self, allocation: devlet.Allocation[None]) -> None:
        _work(self, "release", allocation)


class Gpu(Gpus):
    def prepare(self, allocation: devlet.Allocation[Any]) -> devlet.Edits:
        _work(self, "prepare", allocation)
        return super().prepare(allocation)

    def release(self, allocation: devlet.Allocation[Any]) -> None:
        super().release(allocation)
        _work(self, "release", allocation)
