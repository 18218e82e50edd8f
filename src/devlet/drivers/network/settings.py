"""The `network` driver's settings, and the checks that they pass when the config is loaded.

There are three kinds of resource: `networks` have a CNI config from the operator, `interfaces` are the node's own, and
`inline` takes its CNI config from a DeviceClass or a claim. Each message starts with the key that is wrong, which lets
the config loader point at its line.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from msgspec import Meta

from devlet.drivers.network.chains import chain_of, check_ipam, master_of
from devlet.drivers.network.function_settings import FunctionSettings, merged, vlan_ranges
from devlet.model.names import resource_problem

INLINE = "inline"

Shares = Annotated[int, Meta(ge=1, le=10_000, description="How many claims can have it at once on a node.")]
Allow = Annotated[
    Sequence[Literal["address", "mac"]], Meta(description="What a claim may set, other than the interface's name.")
]
Rdma = Literal["none", "verbs", "management"]
Glob = Annotated[str, Meta(min_length=1, max_length=256)]


@dataclass(frozen=True)
class Network:
    config: Annotated[Mapping[str, Any], Meta(description="A CNI config: a list of plugins, or a single one.")]
    shares: Shares = 64
    parent: Annotated[
        str | None,
        Meta(
            max_length=15, description="The host interface that it needs, or '' for none. Default: the first 'master'."
        ),
    ] = None
    allow: Allow = ()
    rdma: Annotated[Rdma, Meta(description="Which RDMA nodes of its parent's card a claim gets.")] = "none"

    def __post_init__(self) -> None:
        chain_of(self.config)
        if self.rdma != "none" and not self.needs:
            raise ValueError("rdma: the network has no parent interface; name the one with RDMA in 'parent'")

    @property
    def needs(self) -> str | None:
        """The host interface that the network is built on, if it has one."""
        return master_of(chain_of(self.config)) if self.parent is None else self.parent or None


@dataclass(frozen=True)
class Profile(FunctionSettings):
    ipam: Annotated[Mapping[str, Any] | None, Meta(description="A CNI IPAM config. Default: the resource's.")] = None

    def __post_init__(self) -> None:
        check_ipam("ipam", self.ipam or {})


@dataclass(frozen=True)
class Interfaces(FunctionSettings):
    names: Annotated[Sequence[Glob], Meta(description="Globs for the host interfaces to offer.")] = ()
    functions_of: Annotated[
        Sequence[Glob], Meta(description="Globs for interfaces whose SR-IOV functions to offer.")
    ] = ()
    ipam: Annotated[Mapping[str, Any], Meta(description="A CNI IPAM config. Default: no address.")] = field(
        default_factory=dict
    )
    allow: Annotated[
        Sequence[
            Literal["address", "mac", "profile", "vlan", "vlanQos", "trust", "spoofCheck", "minTxRate", "maxTxRate"]
        ],
        Meta(description="What a claim may set, other than the interface's name."),
    ] = ()
    allowed_vlans: Annotated[
        Sequence[int | str], Meta(max_length=256, description="The VLANs that a claim may choose, as 7 or 100-199.")
    ] = ()
    function_count: Annotated[
        int | None, Meta(ge=1, le=65535, description="Create this many functions on each card that has none.")
    ] = None
    profiles: Annotated[
        Mapping[str, Profile], Meta(description="Named settings, of which a claim or its class chooses one.")
    ] = field(default_factory=dict)
    profile: Annotated[str | None, Meta(description="The profile of a claim that chooses none.")] = None
    rdma: Annotated[
        Rdma | None, Meta(description="Which RDMA nodes come with it. Default: verbs, for one-port Ethernet hardware.")
    ] = None

    def __post_init__(self) -> None:
        if not self.names and not self.functions_of:
            raise ValueError("names: no interface is listed; give 'names' or 'functionsOf'")
        check_ipam("ipam", self.ipam)
        if "address" in self.allow and not (self.ipam or any(each.ipam for each in self.profiles.values())):
            raise ValueError("allow: nothing would set the address; add 'ipam: {type: static}'")
        if not vlan_ranges(self.allowed_vlans) and "vlan" in self.allow:
            raise ValueError("allow: a claim could join any VLAN; say which, as in 'allowedVlans: [100-199]'")
        if self.function_count and not self.functions_of:
            raise ValueError("functionCount: no card is listed; give 'functionsOf'")
        # Without a default, a claim that chooses no profile would get a function that is on no VLAN.
        if (self.profiles or self.profile) and self.profile not in self.profiles:
            raise ValueError("profile: it names none of 'profiles'; give the one for a claim that chooses none")
        if not self.profiles:
            merged(self)
        for name, profile in self.profiles.items():
            if problem := resource_problem(name):
                raise ValueError(f"profiles.{name}: this cannot be a profile's name; {problem}")
            try:
                merged(self, profile)
            except ValueError as error:
                raise ValueError(f"profiles.{name}.{error}") from None


@dataclass(frozen=True)
class Inline:
    shares: Shares = 64
    from_claims: Annotated[
        bool, Meta(description="Take a CNI config from claims too. Every pod's author is then root on the node.")
    ] = False
    allow: Allow = ()


@dataclass(frozen=True)
class NetworkSettings:
    networks: Mapping[str, Network] = field(default_factory=dict)
    interfaces: Mapping[str, Interfaces] = field(default_factory=dict)
    inline: Inline | None = None
    cni_path: Annotated[
        Sequence[str],
        Meta(min_length=1, description="The host folders that have CNI plugins. Default: $CNI_PATH, or /opt/cni/bin."),
    ] = field(
        default_factory=lambda: tuple(filter(None, os.environ.get("CNI_PATH", "").split(":"))) or ("/opt/cni/bin",)
    )
    timeout_seconds: Annotated[float, Meta(gt=0, le=600, description="The limit for each call of a plugin.")] = 30

    def __post_init__(self) -> None:
        if not (self.networks or self.interfaces or self.inline):
            raise ValueError("networks: nothing is offered; give 'networks', 'interfaces' or 'inline: {}'")
        for folder in self.cni_path:
            if not folder.startswith("/") or re.search("[:\0]", folder):
                raise ValueError(f"cniPath: {folder!r:.80} cannot be used; give an absolute path without ':'")
        taken = {INLINE: "inline configs"}
        for key, names in (("networks", self.networks), ("interfaces", self.interfaces)):
            for name in names:
                if problem := resource_problem(name):
                    raise ValueError(f"{key}.{name}: this cannot be a resource's name; {problem}")
                if taken.setdefault(name, key) != key:
                    raise ValueError(f"{key}.{name}: this name is taken by {taken[name]}; choose another")

    def function_count_of(self, card: str) -> int | None:
        """The count that the first resource with one gives to the interface of this name."""
        groups = (group for group in self.interfaces.values() if any(fnmatchcase(card, g) for g in group.functions_of))
        return next((group.function_count for group in groups if group.function_count), None)

    @property
    def resources(self) -> list[str]:
        return [*self.networks, *self.interfaces, *([INLINE] if self.inline else [])]
