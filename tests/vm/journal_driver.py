"""A driver that notes each call of its hooks, and the boot that it ran in. The guest gets it in the ConfigMap."""

import contextlib
import os

import devlet


class Journal(devlet.Driver):
    name = "journal.example.com"
    fixed_resources = ("limit", "claim")

    def discover(self):
        return [devlet.Device(resource, resource) for resource in self.fixed_resources]

    def prepare(self, allocation):
        # Neither a refused value nor a change through the driver's own list may cost the state anything.
        with contextlib.suppress(TypeError):
            allocation.state["not JSON"] = {1}
        allocation.state["prepares"] = prepares = list(allocation.state.get("prepares", ()))
        prepares.append("one more")
        self._note("prepare", allocation)

    def release(self, allocation):
        self._note("release", allocation)

    def _note(self, hook, allocation):
        boot = self.host.path("/proc/sys/kernel/random/boot_id").read_text().strip()
        with self.host.path(f"{self.host.directory}/journal").open("a") as journal:
            print(allocation.devices[0].id, hook, len(allocation.state["prepares"]), boot, file=journal, flush=True)
            os.fsync(journal.fileno())
