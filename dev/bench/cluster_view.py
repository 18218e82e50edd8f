"""Measures what `devlet status --cluster` costs a real API server: `python -m dev.bench.cluster_view [NODES]`.

The nodes and the agents' pods are only objects. The scheduler and the controller manager are stopped, so that the API
server does nothing else. Each node reports eight devices, of which four are held.
"""

import datetime
import json
import re
import sys
import tempfile
import uuid
from pathlib import Path

from dev import harness
from dev.harness.api import Object
from dev.harness.cluster import Cluster
from devlet.kube import reports

_DESTINATION = reports.Destination("view", "view")
# The client is devlet's own, which keeps its connections open. The harness's would spend its time on TLS handshakes.
_CREATE = """
import asyncio, json, os, sys
from devlet.kube.client import Client
from devlet.kube.credentials import Credentials
async def main():
    client = Client(Credentials(os.environ["KUBECONFIG"]))
    await asyncio.gather(*(client.request("POST", *each) for each in json.load(open(sys.argv[1]))))
asyncio.run(main())
"""


def _report(pod: str) -> str:
    devices = [reports.Device(f"GPU-{uuid.uuid4()}", "gpu", "free") for _ in range(8)]
    for device in devices[:4]:
        user = reports.Pod(str(uuid.uuid4()), "training", f"job-{uuid.uuid4().hex[:15]}")
        device.state = "held"
        device.holders = [reports.Holder("dra", "prepared", "training", f"training/{user.name}-gpu", [user])]
    return reports.pack(reports.Report("run", pod, drivers=[reports.Driver("gpu.example.com", [], devices, 0, True)]))


def _objects(name: str, node: Object, template: Object) -> list[tuple[str, Object]]:
    now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    annotations = {reports.REPORT_ANNOTATION: _report(name)}
    lease = {"name": _DESTINATION.lease_name(name), "labels": _DESTINATION.labels(name), "annotations": annotations}
    pod = {"metadata": {"name": name, **template["metadata"]}, "spec": {**template["spec"], "nodeName": name}}
    return [
        ("/api/v1/nodes", {"metadata": {"name": name}, "status": node["status"]}),
        ("/api/v1/namespaces/view/pods", pod),
        (reports.leases_path("view"), {"metadata": lease, "spec": {"renewTime": now, "leaseDurationSeconds": 3600}}),
    ]


def _totals(cluster: Cluster) -> list[float]:
    """The server's lists, the bytes of their responses, and its processor time."""
    text = cluster.api.request("GET", "/metrics")
    lists = r'\{.*resource="(?:nodes|pods|leases|daemonsets)".*verb="LIST".*\}'
    names = [f"apiserver_request_total{lists}", f"apiserver_response_sizes_sum{lists}", "process_cpu_seconds_total"]
    return [sum(map(float, re.findall(rf"^{name} (\S+)$", text, re.MULTILINE))) for name in names]


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, harness.start_cluster(Path(folder, "logs")) as cluster:
        for program in ("kube-scheduler", "kube-controller-manager", "kubelet"):
            cluster.node.stop(program)
        install = harness.Install(cluster, "view")
        install.apply_manifests("--config", Path(__file__).parents[2] / "examples/mock.yaml", "--cluster-view")
        template = cluster.api.find("DaemonSet", "view")[0]["spec"]["template"]
        node = cluster.api.find("Node")[0]
        objects = [each for number in range(count) for each in _objects(f"worker-{number}", node, template)]
        Path(folder, "objects").write_text(json.dumps(objects))
        cluster.node.run(sys.executable, "-c", _CREATE, f"{folder}/objects", timeout=1800)
        command = f"{sys.executable} -m devlet status --cluster --agent-namespace=view"
        for flags in ("", "", "--node=worker-0"):
            before = _totals(cluster)
            printed = cluster.node.run("bash", "-c", f"{{ time {command} {flags} | wc -l; }} 2>&1", timeout=300)
            requests, size, seconds = (new - old for new, old in zip(_totals(cluster), before, strict=True))
            print(f"status {flags}: {requests:.0f} lists, {size / 1e6:.2f} MB, {seconds:.1f} s of the server's CPU")
            print("  lines and times:", *printed.split())
        print(f"a report has {len(_report('pod'))} bytes")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5000)
