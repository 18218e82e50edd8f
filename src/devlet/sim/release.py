"""The simulated Kubernetes release: its version, its feature gates, and the API versions that it speaks.

The simulator covers 1.31 to 1.37, and each of its parts asks a `Release` where behaviour differs between them. The
API server and the kubelet each have their own `Release`, because an upgrade changes the API server first.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ADMIN_ACCESS = "DRAAdminAccess"
BINDING = "DRADeviceBindingConditions"
CAPACITY = "DRAConsumableCapacity"
CLAIM_STATUS = "DRAResourceClaimDeviceStatus"
HEALTH = "ResourceHealthStatus"
PARTITIONS = "DRAPartitionableDevices"
PRIORITIZED_LIST = "DRAPrioritizedList"
TAINTS = "DRADeviceTaints"

# For each gate: the minor release in which it first affects DRA, and the one from which it is on by default.
_GATES = {
    ADMIN_ACCESS: (32, 34),
    BINDING: (34, 36),
    CAPACITY: (34, 36),
    CLAIM_STATUS: (32, 33),
    HEALTH: (34, 36),
    PARTITIONS: (33, 36),
    PRIORITIZED_LIST: (33, 34),
    TAINTS: (33, 36),
}
Gates = Mapping[str, bool] | bool | None
"""Gates to override, by name. True turns on every gate that the release has, and False turns them all off."""


@dataclass
class Release:
    minor: int
    patch: int
    gates: frozenset[str]
    """The feature gates that are on."""

    @classmethod
    def parse(cls, text: str, gates: Gates = None) -> "Release":
        match = re.fullmatch(r"v?1\.(3[1-7])\.(\d+)", text)
        if not match:
            raise ValueError(f"cannot simulate Kubernetes {text!r}; give a release of 1.31 to 1.37, such as '1.34.3'")
        minor = int(match[1])
        defaults = {gate: minor >= on for gate, (first, on) in _GATES.items() if minor >= first}
        overrides = dict.fromkeys(defaults, gates) if isinstance(gates, bool) else dict(gates or {})
        if unknown := overrides.keys() - defaults.keys():
            raise ValueError(f"the simulated {text} has no gate {min(unknown)}; its gates are {sorted(defaults)}")
        return cls(minor, int(match[2]), frozenset(gate for gate, on in (defaults | overrides).items() if on))

    def has(self, gate: str) -> bool:
        return gate in self.gates

    def become(self, other: "Release") -> None:
        """Change to `other` in place, so that every part of the component that shares this object is upgraded."""
        self.minor, self.patch, self.gates = other.minor, other.patch, other.gates

    def __str__(self) -> str:
        return f"v1.{self.minor}.{self.patch}"

    @property
    def api_versions(self) -> list[str]:
        """The versions of resource.k8s.io that have ResourceSlices and ResourceClaims, newest first."""
        return ["v1"] if self.minor >= 34 else ["v1beta2", "v1beta1", "v1alpha3"][33 - self.minor :]

    def health_service(self, supported: Sequence[str]) -> str | None:
        """The health service that the kubelet opens on a DRA plugin that advertises `supported`, if any.

        Before 1.37 it opens v1alpha1, whether or not the plugin advertises it.
        """
        v1, alpha = "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"
        return next((service for service in (v1, alpha) if service in supported), None) if self.minor >= 37 else alpha

    def dra_service(self, supported: Sequence[str]) -> str | None:
        """The DRA service that the kubelet calls on a plugin that advertises `supported`. None if it refuses it.

        From 1.34 it takes the plugin's first entry that it knows (pkg/kubelet/cm/dra/plugin/dra_plugin_manager.go).
        1.31 wants any 1.x version number. 1.32 and 1.33 fall back to that alpha service if v1beta1 is not listed.
        """
        if self.minor >= 34:
            return next((version for version in supported if version in ("v1.DRAPlugin", "v1beta1.DRAPlugin")), None)
        if self.minor == 31:
            return "1.0.0" if any(re.fullmatch(r"v?1(\.\d+)+", version) for version in supported) else None
        if not supported:
            return None
        return "v1beta1.DRAPlugin" if "v1beta1.DRAPlugin" in supported else "1.0.0"
