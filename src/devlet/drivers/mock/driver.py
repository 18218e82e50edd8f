"""The mock driver's hooks."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import devlet
from devlet.drivers.mock.devices import family
from devlet.drivers.mock.mishaps import Action, Mishaps
from devlet.drivers.mock.settings import Conduct, MockSettings, variable


class Mock(devlet.Driver[None]):
    settings: MockSettings

    @property
    def fixed_resources(self) -> Sequence[str]:  # type: ignore[override]
        return tuple(each for name, resource in self.settings.resources.items() for each in resource.resources(name))

    @property
    def _mishaps_file(self) -> Path:
        return self.host.path(f"{self.host.directory}/mishaps.json")

    def manifests(self) -> devlet.Manifests:
        return devlet.Manifests(mounts=[devlet.Mount("/dev", read_only=True)])

    def discover(self) -> Iterator[devlet.Device]:
        settings, mishaps = self.settings, Mishaps.read(self._mishaps_file)
        for name, resource in settings.resources.items():
            for index in range(resource.count):
                whole = f"{name}-{index}"
                for device in family(name, resource, self.host.name, index):
                    if mishaps.unplugged.isdisjoint((whole, device.id)):
                        fault = mishaps.fault(settings, device.id) or mishaps.fault(settings, whole)
                        yield replace(device, fault=fault) if fault else device

    def befall(self, action: Action, id: str, reason: str) -> None:
        """Raises ValueError for what cannot be done."""
        mishaps = Mishaps.read(self._mishaps_file)
        mishaps.apply(self.settings, action, id, reason)
        mishaps.write(self._mishaps_file)
        self.changed()

    async def prepare(self, allocation: devlet.Allocation[None]) -> devlet.Edits:
        await self._behave("prepare", allocation)
        ids: dict[str, list[str]] = defaultdict(list)
        granted: dict[str, float] = defaultdict(int)
        for device in allocation.devices:
            ids[variable(device.resource)].append(device.id)
            for name, amount in allocation.consumed.get(device.id, {}).items():
                granted[variable(device.resource, "capacity", name)] += amount
            if device.data:
                allocation.report(device, **device.data["report"])
        amounts = {name: str(round(amount, 9)).removesuffix(".0") for name, amount in granted.items()}
        return devlet.Edits(env=amounts | {name: ",".join(sorted(held)) for name, held in ids.items()})

    async def release(self, allocation: devlet.Allocation[None]) -> None:
        await self._behave("release", allocation)

    async def _behave(self, hook: str, allocation: devlet.Allocation[None]) -> None:
        held = {device.resource for device in allocation.devices}
        for name, resource in self.settings.resources.items():
            if held.isdisjoint(resource.resources(name)):
                continue
            conduct: Conduct = getattr(resource, hook)
            if conduct.seconds:
                await asyncio.sleep(conduct.seconds)
            if conduct.error:
                raise devlet.Rejected(conduct.error)
            if (failed := allocation.state.get(key := f"{name}/{hook}", 0)) < conduct.failures:
                allocation.state[key] = failed + 1
                raise devlet.NotYet(f"this is mock failure {failed + 1} of {conduct.failures}")
