"""What every measure needs: the cluster, the plugins to compare, and how many rounds to run."""

import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dev import harness
from dev.bench.plugin import Plugin

DEVLET, FLOOR = "devlet", "floor"
KUBELET = "/var/lib/kubelet"
Entry = Mapping[str, Any]


@dataclass
class Rig:
    cluster: harness.Cluster
    dp_peers: Sequence[tuple[str, list[str]]] = ()
    dra_peers: Sequence[tuple[str, list[str]]] = ()
    scale: float = 1
    _numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(21000))

    def rounds(self, usual: int) -> int:
        return max(2, round(usual * self.scale))

    def fresh_name(self) -> str:
        return f"b{next(self._numbers)}"

    def driver_name(self) -> str:
        return f"{self.fresh_name()}.example.com"

    def devlet(self, name: str, entries: Sequence[Entry], api: str, *flags: str) -> Plugin:
        """An agent as the manifests deploy it: with probes, and without credentials if it serves no DRA."""
        port = next(self._numbers)
        config = self.cluster.logs / f"{port}.yaml"
        config.write_text(json.dumps({"drivers": entries}))
        command = [sys.executable, "-m", "devlet", "run", f"--config={config}", f"--api={api}", *flags]
        unset = ["env", "--unset=KUBECONFIG"] if api == "device-plugin" else []
        return Plugin(self.cluster, DEVLET, name, [*unset, *command, f"--listen=127.0.0.1:{port}"], port)

    def mock(self, api: str, *flags: str, **card: Any) -> Plugin:
        name = self.driver_name()
        return self.devlet(name, [{"type": "mock", "name": name, "resources": {"card": card}}], api, *flags)

    def floor(self) -> Plugin:
        name = self.driver_name()
        return Plugin(self.cluster, FLOOR, name, [sys.executable, "-m", "dev.bench.floor", name])

    def peers(self, given: Sequence[tuple[str, list[str]]]) -> list[Plugin]:
        return [Plugin(self.cluster, name, name, command) for name, command in given]
