"""The network driver in the agent's pod, as `devlet manifests` installs it, running the host's CNI plugins."""

import json

import pytest

from dev import harness
from dev.soak.network.rig import cni_path
from devlet.plugins.dra.sandboxes.start_order import waiver_annotation

SUBNET = "198.19.1"
LOOK = "ip -o -4 address show dev net1 up; " + harness.objects.IDLE


@pytest.mark.slow
def test_installed_agent_gives_a_pod_its_interface_and_takes_it_back(cluster, node, image, namespace, driver, config):
    node.run("ip", "link", "add", "install0", "up", "type", "veth", "peer", "name", "install1")
    node.run("ip", "link", "set", "install1", "up")
    plugin = {"type": "macvlan", "master": "install0", "ipam": {"type": "host-local", "subnet": f"{SUBNET}.0/24"}}
    networks = {"lan": {"shares": 4, "config": {"cniVersion": "1.0.0", "name": driver, "plugins": [plugin]}}}
    file = config({"type": "network", "name": driver, "cniPath": [cni_path(node)], "networks": networks})
    install = harness.Install(cluster, f"{namespace.name}-agent")

    def leases():
        return [path.name for path in node.path(f"/var/lib/cni/networks/{driver}").glob(f"{SUBNET}.*")]

    def reported():
        return namespace.get("ResourceClaim", "lan")["status"].get("devices")

    def refusal(pod):
        try:
            pods = f"/api/v1/namespaces/{namespace.name}/pods"
            cluster.api.request("POST", pods, {"apiVersion": "v1", **pod}, dryRun="All")
        except harness.ApiError as error:
            return str(error)

    try:
        install.apply_manifests("--config", file)
        in_agent = ["exec", install.wait_ready()["metadata"]["name"], "--", "devlet"]
        namespace.apply(harness.claim("lan", f"lan.{driver}"), harness.claim("unused", f"lan.{driver}"))
        namespace.apply(harness.pod("on-host", claims=["unused"], hostNetwork=True))
        namespace.run(harness.pod("user", claims=["lan"], script=LOOK))

        [address] = leases()
        assert f"inet {address}/24" in namespace.wait_for("its output", lambda: namespace.logs("user"))
        assert namespace.wait_for("the claim's status", reported)[0]["networkData"]["ips"] == [f"{address}/24"]
        assert "remove its hostNetwork" in namespace.wait_event("on-host", "FailedPrepareDynamicResources")
        assert f"claim {namespace.name}/lan is attached" in install.kubectl(*in_agent, "status")
        checks = json.loads(install.kubectl(*in_agent, "doctor", "-o", "json"))["checks"]
        assert {"nri", "shell", "permissions"} <= {each["check"] for each in checks if each["result"] == "ok"}

        # The kubelet will not prepare the claim for a second pod, so the API server has to look at that one.
        later = harness.pod("later", claims=["lan"])
        [listing] = later["spec"]["containers"]
        later["spec"]["containers"].append({**listing, "name": "second", "resources": {}})
        assert "could start before claim lan" in namespace.wait_for("the policy", lambda: refusal(later))
        assert not refusal({**later, "spec": {**later["spec"], "initContainers": [{**listing, "name": "init"}]}})
        assert not refusal({**later, "metadata": {"name": "later", "annotations": {waiver_annotation(driver): "true"}}})
        assert not refusal(harness.pod("later", claims=["lan"]))

        namespace.delete("user", "on-host")
        assert leases() == []
    finally:
        print(install.describe())  # shown if the test failed
        namespace.delete(*namespace.pods(), force=True)
        install.remove()
        node.run("ip", "link", "delete", "install0")
