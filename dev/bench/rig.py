"""What every measure needs: the cluster, the plugins to compare, and how many rounds to run."""

import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dev import harness
from dev.bench.plugin import Plugin

DEVLET, FLOOR = "devlet", "floor"
DP_PEER, DRA_PEER = "generic-device-plugin", "dra-example-driver"
PROGRAMS = {DP_PEER: "generic-device-plugin", DRA_PEER: "dra-example-kubeletplugin"}
KUBELET = "/var/lib/kubelet"
Entry = Mapping[str, Any]


@dataclass
class Rig:
    cluster: harness.Cluster
    peers: Path | None = None
    """The folder that has the peers' `PROGRAMS`. Without it, devlet is measured alone."""
    scale: float = 1
    _numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(21000))

    def rounds(self, usual: int) -> int:
        return max(2, round(usual * self.scale))

    def fresh_name(self) -> str:
        return f"b{next(self._numbers)}"

    def driver_name(self) -> str:
        return f"{self.fresh_name()}.example.com"

    def devlet(self, name: str, entries: Sequence[Entry], api: str, *flags: str, under: Sequence[str] = ()) -> Plugin:
        """An agent as the manifests deploy it: with probes, and without credentials if it serves no DRA."""
        port = next(self._numbers)
        config = self.cluster.logs / f"{port}.yaml"
        config.write_text(json.dumps({"drivers": entries}))
        command = [sys.executable, "-m", "devlet", "run", f"--config={config}", f"--api={api}", *flags]
        unset = ["env", "--unset=KUBECONFIG"] if api == "device-plugin" else []
        return Plugin(self.cluster, DEVLET, name, [*under, *unset, *command, f"--listen=127.0.0.1:{port}"], port)

    def mock(self, api: str, *flags: str, **card: Any) -> Plugin:
        name = self.driver_name()
        return self.devlet(name, [{"type": "mock", "name": name, "resources": {"card": card}}], api, *flags)

    def floor(self) -> Plugin:
        name = self.driver_name()
        return Plugin(self.cluster, FLOOR, name, [sys.executable, "-m", "dev.bench.floor", name])

    def dp_peers(self, glob: str) -> list[Plugin]:
        """generic-device-plugin, offering each device node that matches."""
        if not self.peers:
            return []
        domain, device = self.driver_name(), json.dumps({"name": "card", "groups": [{"paths": [{"path": glob}]}]})
        flags = [f"--domain={domain}", f"--device={device}", f"--listen=127.0.0.1:{next(self._numbers)}"]
        return [Plugin(self.cluster, DP_PEER, f"{domain}/card", [str(self.peers / PROGRAMS[DP_PEER]), *flags])]

    def dra_peers(self, devices: int) -> list[Plugin]:
        """dra-example-driver as its chart deploys it, but with no rate limit. Its ports are in the node's namespace."""
        if not self.peers:
            return []
        name = self.driver_name()
        flags = [f"--driver-name={name}", f"--num-devices={devices}", "--cdi-root=/var/run/cdi", "--kube-api-qps=-1"]
        ports = [f"--{server}-port={next(self._numbers)}" for server in ("healthcheck", "metrics")]
        return [Plugin(self.cluster, DRA_PEER, name, [str(self.peers / PROGRAMS[DRA_PEER]), *flags, *ports])]
