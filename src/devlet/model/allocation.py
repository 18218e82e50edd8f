"""The arguments of the hooks that work on devices: an `Allocation`, and for `attach` and `detach` a `Sandbox`.

An allocation is one grant of devices, through either kubelet API. The agent builds a fresh object for each hook call.
Only its `state` and its reports last from one call to the next.
"""

import ipaddress
import json
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Generic, Literal, TypeVar

from devlet.model.checks import ATTRIBUTES_LIMIT, attribute_problem, plain
from devlet.model.device import Device, Version

if TYPE_CHECKING:
    import typing_extensions

    Params = typing_extensions.TypeVar("Params", default=Any)
else:
    Params = TypeVar("Params")

Api = Literal["device-plugin", "dra"]
DEVICE_PLUGIN: Final = "device-plugin"
DRA: Final = "dra"
AddedAttributes = dict[str, dict[str, str | int | bool | Version]]
"""By device id."""

# The API server's limits on one entry of a ResourceClaim's status.devices.
DATA_BYTES_LIMIT = 10 * 1024
IPS_LIMIT = 16
_TEXT_BYTES_LIMITS = {"interfaceName": 256, "hardwareAddress": 128}


@dataclass(frozen=True, slots=True)
class Claim:
    """The identity of a ResourceClaim."""

    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class _WithState:
    state: MutableMapping[str, Any]

    async def update_state(self, values: Mapping[str, Any]) -> None:
        """Like `state.update(values)`, for an async hook: the event loop keeps running while the disk syncs."""
        if update := getattr(self.state, "_devlet_update", None):
            await update(values)
        else:  # A test has built this object with a plain dict.
            self.state.update(values)


@dataclass(frozen=True, kw_only=True)
class Allocation(_WithState, Generic[Params]):
    """One request of one claim (DRA), or one pod's devices of one resource (Device Plugin API)."""

    id: str
    """A DNS label, the same in every hook call for this allocation."""
    devices: tuple[Device, ...]
    exclusive: tuple[Device, ...]
    """The devices with no other holder at this call: the only ones that a hook may reset."""
    params: Params
    api: Api
    claim: Claim | None = None
    state: MutableMapping[str, Any] = field(default_factory=dict)
    """JSON values that are kept until `release` succeeds. Each is on disk by the time its assignment returns.

    An assignment blocks until then, so an async hook should use `update_state`.
    """
    consumed: Mapping[str, Mapping[str, int | float]] = field(default_factory=dict)
    """By device id, how much of each capacity is this allocation's: what the claim asked for, or an even share."""
    shares: Mapping[str, int] = field(default_factory=dict)
    """By device id, how many of its shares are this allocation's."""
    set_by_claim: frozenset[str] = frozenset()
    """The top-level fields of `params` that the claim's own config set or changed, and not only its DeviceClass."""
    _devlet_report: Callable[[str, dict[str, Any]], None] | None = field(default=None, repr=False, compare=False)
    _devlet_attributes: AddedAttributes | None = field(default_factory=dict, repr=False, compare=False)

    def _check_own(self, device: Device) -> None:
        if all(own.id != device.id for own in self.devices):
            raise ValueError(f"device {device.id} is not in this allocation")

    def add_attributes(self, device: Device, attributes: Mapping[str, str | int | bool | Version]) -> None:
        """Show these in a claim's metadata file, over the device's own. They are stored with `prepare`'s result."""
        self._check_own(device)
        if self._devlet_attributes is None:
            raise ValueError("attributes can be added only to the allocation that prepare is given")
        for name, value in attributes.items():
            if problem := attribute_problem(name, value):
                raise ValueError(f"attribute {name!r:.80} cannot be added: {problem}")
        added = {**self._devlet_attributes.get(device.id, {}), **plain(attributes)}
        if len(added) > ATTRIBUTES_LIMIT:
            raise ValueError(f"a device can get {ATTRIBUTES_LIMIT} more attributes; add fewer")
        self._devlet_attributes[device.id] = added

    def report(
        self,
        device: Device,
        data: Mapping[str, Any] | None = None,
        interface_name: str | None = None,
        ips: Iterable[str] = (),
        hardware_address: str | None = None,
    ) -> None:
        """Show this in the claim's status, in place of the last report on `device`. It never waits for the write."""
        self._check_own(device)
        report = checked_report(data, interface_name, ips, hardware_address)
        if self._devlet_report is not None:
            self._devlet_report(device.id, report)


@dataclass(frozen=True, kw_only=True)
class Sandbox(_WithState):
    """What the containers of one pod share. A pod gets a new sandbox after a reboot, or if the old one dies."""

    id: str
    netns: str
    """The host path of its network namespace. In `detach` it is empty if that has gone."""
    pod_namespace: str
    pod_name: str
    pod_uid: str
    allocations: tuple[Allocation[Any], ...] = ()
    """In `attach`, all of the pod's allocations from this driver, in the order in which they are attached."""
    state: MutableMapping[str, Any] = field(default_factory=dict)
    """Like `Allocation.state`, but for one allocation in this sandbox, and kept until `detach` succeeds."""


def checked_report(
    data: Mapping[str, Any] | None, interface_name: str | None, ips: Iterable[str], hardware_address: str | None
) -> dict[str, Any]:
    """Spell a report as the claim's status does. Raises ValueError for what the API server would refuse."""
    report: dict[str, Any] = {}
    if data is not None:
        try:
            text = json.dumps({**data}, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"a report's data must be a JSON object: {error}") from None
        if len(text) > DATA_BYTES_LIMIT:
            raise ValueError(f"a report's data is over {DATA_BYTES_LIMIT} bytes; report less")
        report["data"] = json.loads(text)
    network: dict[str, Any] = {"interfaceName": interface_name, "hardwareAddress": hardware_address}
    for name, limit in _TEXT_BYTES_LIMITS.items():
        if network[name] and not (isinstance(network[name], str) and len(network[name].encode()) <= limit):
            raise ValueError(f"a report's {name} must be text of at most {limit} bytes")
    addresses = [ips] if isinstance(ips, str) else ips
    network["ips"] = list(dict.fromkeys(ipaddress.ip_interface(ip).with_prefixlen for ip in addresses))
    if len(network["ips"]) > IPS_LIMIT:
        raise ValueError(f"a report can have {IPS_LIMIT} ips; report fewer")
    if given := {name: value for name, value in network.items() if value}:
        report["networkData"] = given
    return report
