"""The `gpu` driver's settings, and the checks that they pass when the config is loaded.

A resource is one rule or a list of rules, and a GPU goes to the first rule that it matches. Each message starts with
the key that is wrong, which lets the config loader point at its line.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from devlet.drivers.gpu.maker import Kind, Vendor
from devlet.drivers.gpu.presets import PRESETS, PresetName
from devlet.model.checks import SHARES_LIMIT
from devlet.model.names import resource_problem
from devlet.model.quantity import quantity

# Under the Device Plugin API each resource is a socket and a server.
RESOURCES_LIMIT = 256
_NON_EMPTY = Meta(min_length=1, max_length=256)
_Text = Annotated[str, _NON_EMPTY]
_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


def _sysfs_address(written: str) -> str:
    """lspci leaves out the domain, and nvidia-smi writes it with eight digits and uses capitals."""
    if not (found := _ADDRESS.fullmatch(written.lower())):
        raise ValueError(f"address: {written!r:.60} is not a PCI address; write it like '0000:3b:00.0'")
    return f"{int(found[1] or '0', 16):04x}:{found[2]}"


def _check_memory(key: str, written: str | None) -> None:
    if written is None:
        return
    try:
        is_plausible = len(written) <= 32 and quantity(written) >= 2**20
    except ValueError:
        is_plausible = False
    if not is_plausible:
        raise ValueError(f"{key}: {written!r:.60} is not an amount of memory; write it like 16Gi or 512Mi")


@dataclass(frozen=True)
class Rule:
    """Which GPUs a resource has. A key that is left out matches anything."""

    vendor: Vendor | None = None
    model: _Text | None = None
    """A glob for the whole name, such as "*H100*". Case does not matter."""
    min_memory: str | None = None
    max_memory: str | None = None
    address: str | Annotated[tuple[str, ...], _NON_EMPTY] | None = None
    """The PCI address of a GPU, or a list of them. A partition has the address of its GPU."""
    profile: _Text | None = None
    """A glob for a partition's profile, such as "1g.*" or "cpx_nps4". A whole GPU has the profile "none"."""
    kind: Kind = "gpu"
    """Only a rule with "npu" matches an NPU."""
    shares: Annotated[int, Meta(ge=1, le=SHARES_LIMIT)] = 1
    """How many holders each GPU can have at once. Nothing limits what a holder uses."""

    def __post_init__(self) -> None:
        _check_memory("minMemory", self.min_memory)
        _check_memory("maxMemory", self.max_memory)
        if self.min_memory and self.max_memory and quantity(self.min_memory) > quantity(self.max_memory):
            raise ValueError("minMemory: it is above maxMemory, so no GPU can match; swap the two")
        if self.address is not None:
            written = (self.address,) if isinstance(self.address, str) else self.address
            object.__setattr__(self, "address", tuple(map(_sysfs_address, written)))


@dataclass(frozen=True)
class NvidiaSettings:
    driver_root: str | None = None
    """The host folder that NVIDIA's driver is installed under. By default, the usual places are searched."""
    dev_root: str | None = None
    """The host folder whose `dev` has NVIDIA's device nodes."""
    mig: Literal["existing", "on-demand", "ignore"] = "existing"
    """Whether to offer the MIG devices that exist, to make them when a pod asks, or to offer only whole GPUs."""
    toolkit: bool | None = None
    """Use the CDI spec of NVIDIA's container toolkit if it is current. By default, only if the runtime has CDI on."""

    def __post_init__(self) -> None:
        for key, path in (("driverRoot", self.driver_root), ("devRoot", self.dev_root)):
            if path is not None and (not path.startswith("/") or ".." in path.split("/") or not path.isprintable()):
                raise ValueError(f"{key}: {path!r:.80} cannot be used; write an absolute path without '..'")


@dataclass(frozen=True)
class GpuSettings:
    resources: (
        Annotated[
            Mapping[str, Rule | Annotated[tuple[Rule, ...], _NON_EMPTY]], Meta(min_length=1, max_length=RESOURCES_LIMIT)
        ]
        | None
    ) = None
    """A GPU goes to the first rule that it matches. By default, every GPU is the resource `gpu`."""
    nvidia: NvidiaSettings = field(default_factory=NvidiaSettings)
    preset: PresetName | None = None
    """Offer one maker's GPUs under the names and IDs of its own plugins. A GPU that matches no rule gets those."""
    one_share_each: bool = False
    """Refuse a limit for more than one share, because several shares give a container no more of a GPU."""

    def __post_init__(self) -> None:
        if self.preset == "nvidia-single" and self.nvidia.mig == "on-demand":
            raise ValueError("preset: MIG devices that are made on demand need a name for each profile; use 'nvidia'")
        for name, rule in self.rules() if self.preset else ():
            if self.preset and rule.vendor not in (None, PRESETS[self.preset].vendor):
                raise ValueError(f"resources.{name}: this preset has no GPU of {rule.vendor}; add an entry for those")
        for name in self.resources or ():
            if problem := resource_problem(name):
                raise ValueError(f"resources.{name}: this cannot be a resource's name; {problem}")

    def rules(self) -> Iterator[tuple[str, Rule]]:
        """Each rule that the config has, with its resource, in the order in which they are tried."""
        for resource, rules in (self.resources or {}).items():
            yield from ((resource, rule) for rule in (rules if isinstance(rules, tuple) else (rules,)))
