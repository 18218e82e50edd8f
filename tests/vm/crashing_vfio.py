"""The `vfio` driver, whose agent dies after the next unbind once a test has made the file CRASH."""

import os
from pathlib import Path

from devlet.drivers.vfio import binding
from devlet.drivers.vfio.driver import Vfio

CRASH = Path("/host/dev/crash-after-unbind")


class CrashingVfio(Vfio):
    def start(self):
        write = binding.write

        def write_and_crash(file, text, lock):
            write(file, text, lock)
            if file.name == "unbind" and CRASH.exists():
                CRASH.unlink()
                os._exit(137)  # A container's first process cannot send itself SIGKILL.

        binding.write = write_and_crash
