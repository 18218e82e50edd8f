"""Creates the SR-IOV virtual functions that `functionCount` asks for.

The kernel changes a count only by way of 0, which destroys every function, whoever is using it. So the driver writes a
count only to a card that has no functions, and reports any other difference. Only `create` writes, and only the
driver's `monitor` calls it. `devlet devices` and `devlet doctor` do not run that hook.
"""

import logging
import time
from collections.abc import Iterator

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.interfaces import hardware_of, sysfs_view
from devlet.drivers.network.netlink import Link, NetlinkError
from devlet.drivers.network.settings import NetworkSettings
from devlet.hardware import PciDevice

log = logging.getLogger(__name__)

# A failed attempt may reset the card, and that is an event that would start the next attempt at once.
RETRY_SECONDS = 60


class FunctionCounts:
    def __init__(self, host: devlet.Host, settings: NetworkSettings) -> None:
        self._host = host
        self._settings = settings
        self._failures: dict[str, tuple[float, str]] = {}
        """By PCI address, when the last attempt failed and why."""

    def _cards(self) -> Iterator[tuple[Link, PciDevice, int]]:
        """Each physical function that has not the count that the config gives it. A glob may match other interfaces."""
        if not any(group.function_count for group in self._settings.interfaces.values()):
            return
        for link in netlink.links():
            if count := self._settings.function_count_of(link.name):
                interface = sysfs_view(self._host, link)
                card = interface.pci_function
                is_card = card and not card.physical_function and not interface.is_representor
                if card and is_card and len(card.virtual_functions) != count:
                    yield link, card, count

    def problems(self) -> Iterator[devlet.Skipped]:
        for link, card, count in self._cards():
            if present := len(card.virtual_functions):
                fix = f"when none is in use, write 0 to /sys/bus/pci/devices/{card.name}/sriov_numvfs"
                reason = f"it has {present} and not {count}, and a change would destroy them; {fix}"
            elif not card.function_limit:
                reason = "it has no SR-IOV; turn that on in the firmware of the card and of the machine"
            elif count > card.function_limit:
                reason = f"it can have only {card.function_limit}; lower functionCount"
            elif failure := self._failures.get(card.name):
                reason = failure[1]
            else:
                reason = f"it has none yet; a running agent creates {count}"
            yield devlet.Skipped(f"the functions of {link.name}", reason)

    def create(self, held: set[str]) -> bool:
        """Leaves alone the cards that are `held` as devices themselves. Returns True if an attempt is still owed."""
        is_owed = False
        for link, card, count in self._cards():
            if card.virtual_functions or count > card.function_limit or hardware_of(self._host, link).id in held:
                continue
            if (failure := self._failures.get(card.name)) and time.monotonic() < failure[0] + RETRY_SECONDS:
                is_owed = True
                continue
            try:
                netlink.set_up(link)  # Functions pass no packets while their card's interface is down.
                (card.folder / "sriov_numvfs").write_text(str(count))
            except (OSError, NetlinkError) as error:
                reason = f"{count} could not be created ({error}); the node's kernel log ('dmesg') may say why"
                self._failures[card.name], is_owed = (time.monotonic(), reason), True
            else:
                self._failures.pop(card.name, None)
                log.info("created %d virtual functions on %s", count, link.name)
        return is_owed
