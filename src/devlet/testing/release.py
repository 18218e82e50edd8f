"""What differs between Kubernetes releases."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> "Release":
        match = re.fullmatch(r"v?1\.(3[1-7])\.(\d+)", text)
        if not match:
            raise ValueError(f"cannot simulate Kubernetes {text!r}; give a release of 1.31 to 1.37, such as '1.34.3'")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"v1.{self.minor}.{self.patch}"

    @property
    def api_versions(self) -> list[str]:
        """The versions of resource.k8s.io that have slices and claims, newest first."""
        return ["v1"] if self.minor >= 34 else ["v1beta2", "v1beta1", "v1alpha3"][33 - self.minor :]

    def dra_service(self, supported: Sequence[str]) -> str | None:
        """Which key of `PREPARE` the kubelet calls on a plugin that advertises `supported`. None is a refusal."""
        if self.minor >= 34:
            return next((version for version in supported if version in ("v1.DRAPlugin", "v1beta1.DRAPlugin")), None)
        if self.minor == 31:
            return "1.0.0" if any(re.fullmatch(r"v?1(\.\d+)+", version) for version in supported) else None
        if not supported:
            return None
        return "v1beta1.DRAPlugin" if "v1beta1.DRAPlugin" in supported else "1.0.0"
