"""The agent's pod cannot find another pod's secret, and still knows when that pod has stopped."""

import secrets

import yaml

from dev import harness

# It reads every small regular file that the agent's container has, but for those of its image and the kernel's own.
SEARCH = """
import os, stat, sys
marker = sys.argv[1][::-1].encode()
for top in ("/host", "/proc", "/dev", "/run", "/var", "/tmp"):
    for folder, children, names in os.walk(top):
        if folder in ("/host/sys", "/proc/sys"):
            children.clear()
        for path in (f"{folder}/{name}" for name in names):
            try:
                if stat.S_ISREG(os.stat(path).st_mode):
                    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                    try:
                        if marker in os.read(file, 2**20):
                            print(path)
                    finally:
                        os.close(file)
            except OSError:
                pass
"""


def test_agents_pod_finds_no_secret_and_follows_its_holders(cluster, node, image, namespace, driver, tmp_path):
    marker = secrets.token_hex(16)
    rules = {"zero": {"path": "/dev/zero", "mounts": [{"path": "/var/lib/sdk"}]}}
    config = tmp_path / "devlet.yaml"
    config.write_text(yaml.safe_dump({"drivers": [{"type": "host", "name": driver, "resources": rules}]}))
    # A CSI driver's global mount, and the shared memory of a pod with hostIPC.
    planted = ["/var/lib/kubelet/plugins/kubernetes.io/csi/marker", "/dev/shm/marker"]
    node.run("mkdir", "-p", "/var/lib/kubelet/plugins/kubernetes.io/csi", "/var/lib/sdk")
    for path in [*planted, "/var/lib/sdk/marker"]:
        node.path(path).write_text(marker)
    namespace.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"key": marker}})
    pod = harness.pod("holder", limits={f"{driver}/zero": 1}, terminationGracePeriodSeconds=6)
    pod["spec"]["volumes"] = [{"name": "key", "secret": {"secretName": "key"}}]
    pod["spec"]["containers"][0] |= {
        "command": ["sh", "-c", "echo $KEY; sleep 3600"],
        "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "key"}}}],
        "volumeMounts": [{"name": "key", "mountPath": "/key"}],
        # The environment of a root process with no capabilities is open to any other such process.
        "securityContext": {"capabilities": {"drop": ["ALL"]}},
    }
    install = harness.Install(cluster, "secrets")
    try:
        install.apply_manifests("--config", config)
        agent = install.wait_ready()["metadata"]["name"]

        def status():
            return install.kubectl("exec", agent, "--", "devlet", "status", "-o", "json")

        cluster.wait_allocatable(f"{driver}/zero", 1)
        namespace.run(pod)
        found = install.kubectl("exec", agent, "--", "python", "-c", SEARCH, marker[::-1])
        assert found.split() == ["/host/var/lib/sdk/marker"]  # which the config asks for, and proves the search

        namespace.wait_for("the holder's name", lambda: f"{namespace.name}/holder" in status())
        # It ignores SIGTERM, so it runs on for its grace period, while the kubelet no longer lists it.
        container = namespace.container_id("holder")
        cluster.api.delete("Pod", "holder", namespace.name)
        namespace.wait_event("holder", "Killing")
        namespace.delete("holder", force=True)
        namespace.wait_for("the release", lambda: '"held"' not in status())
        assert container not in node.run("ctr", "-n", "k8s.io", "tasks", "list", "-q")
    finally:
        print(install.describe())
        install.remove()
        node.run("rm", "-rf", *planted, "/var/lib/sdk")
