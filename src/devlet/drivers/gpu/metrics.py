"""Reads the numbers that the `gpu` driver publishes, once for each physical GPU.

A partitioned GPU has one series, under an ID that no partition has, so that a sum counts its power once. Each GPU is
read on a thread of its own. One that hangs is left out, and is not asked again until its thread has ended.
"""

import logging
import threading
import time
from collections.abc import Mapping, Sequence

from devlet.drivers.gpu.maker import Maker, Vendor, vendor_of
from devlet.model.device import Device
from devlet.model.errors import explain

log = logging.getLogger(__name__)

# The agent gives the whole hook 3 s.
READ_SECONDS = 2.0


class GpuMetrics:
    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}

    def read(self, makers: Mapping[Vendor, Maker], devices: Sequence[Device]) -> dict[str, dict[str, float | None]]:
        found: dict[str, dict[str, float | None]] = {}

        def read_one(id: str, maker: Maker, address: str) -> None:
            try:
                readings = maker.readings(address)
                found[id] = {f"gpu_{name}": value for name, value in readings._asdict().items()}
            except Exception as error:  # A broken GPU gets its fault from `discover`.
                log.debug("%s has no metrics: %s", id, explain(error))

        self._threads = {id: thread for id, thread in self._threads.items() if thread.is_alive()}
        started = []
        for device in devices:
            if (vendor := vendor_of(device)) and (maker := makers.get(vendor)):
                id, address = maker.whole_gpu(device)
                if id not in self._threads:
                    self._threads[id] = threading.Thread(target=read_one, args=(id, maker, address), daemon=True)
                    self._threads[id].start()
                    started.append(self._threads[id])
        deadline = time.monotonic() + READ_SECONDS
        for thread in started:
            thread.join(max(0, deadline - time.monotonic()))
        return found.copy()
