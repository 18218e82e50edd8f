"""What a real API server makes of the manifests. No agent runs here."""

import pytest
import yaml
from click.testing import CliRunner

from dev import harness
from devlet.cli.app import app
from devlet.deploy.output import as_yaml

# Text that two YAML parsers might not read alike.
CONFIG = """\
# é 😀 $(HOME)
---
drivers:
  - {type: host, name: accepted.example.com, resources: {y: {usb: {vendor: 0403}}, Big_1: {mounts: [{path: /var/x}]}}}
  - {type: 'needy.py:Needy'}

"""
NEEDY = """
import devlet

class Needy(devlet.Driver):
    name = "needy.example.com"

    def discover(self):
        return []

    def manifests(self):
        return devlet.Manifests(%s)
"""


@pytest.fixture
def printed(tmp_path, cluster, namespace):
    def write(asks="", *flags):
        (tmp_path / "devlet.yaml").write_text(CONFIG)
        (tmp_path / "needy.py").write_text(NEEDY % asks)
        place = [f"--config={tmp_path}/devlet.yaml", f"--namespace={namespace.name}", "--name=y", "--image=none"]
        place.append(f"--resource-api={cluster.api.version_of('DeviceClass').partition('/')[2]}")
        result = CliRunner().invoke(app, ["manifests", *place, *flags], catch_exceptions=False)
        (tmp_path / "objects.yaml").write_text(result.stdout)
        return tmp_path / "objects.yaml"

    return write


@pytest.mark.parametrize("asks", ["", "privileged=True", "capabilities=['SYS_ADMIN'], host_network=True"])
def test_objects_are_valid_and_the_config_arrives_unchanged(node, printed, asks):
    file = printed(asks, "--preset=openshift")
    stored = yaml.safe_load(node.run("kubectl", "apply", "--dry-run=server", "--output=yaml", f"--filename={file}"))
    [config_map] = [each for each in stored["items"] if each["kind"] == "ConfigMap"]
    assert config_map["data"] == {"devlet.yaml": CONFIG, "needy.py": NEEDY % asks}


@pytest.mark.matrix
@pytest.mark.parametrize(("flags", "kind"), [([], "DeviceClass"), (["--samples"], "ResourceClaimTemplate")])
def test_objects_are_valid_in_the_version_that_the_cluster_serves(node, namespace, printed, flags, kind):
    arguments = ["--dry-run=server", f"--namespace={namespace.name}", f"--filename={printed('', *flags)}"]
    assert f"{kind.lower()}.resource.k8s.io/" in node.run("kubectl", "apply", *arguments)


@pytest.fixture
def policed(node, printed):
    file = printed()
    kinds = ("ValidatingAdmissionPolicy", "ServiceAccount", "ClusterRole")
    objects = [each for each in yaml.safe_load_all(file.read_text()) if each["kind"].startswith(kinds)]
    file.write_text(as_yaml(objects))
    node.run("kubectl", "apply", f"--filename={file}")
    yield
    node.run("kubectl", "delete", f"--filename={file}")


def test_policies_refuse_what_is_not_the_agents_on_its_own_node(cluster, node, namespace, policed):
    def client(*flags):
        token = node.run("kubectl", "create", "token", "y", f"--namespace={namespace.name}", *flags)
        return cluster.api.with_token(token.strip())

    agent = client("--bound-object-kind=Node", f"--bound-object-name={node.name}")

    def refusal(api, method, path, body, **query):
        try:
            api.request(method, path, body, dryRun="All", **query)
        except harness.ApiError as error:
            return str(error)
        return ""

    def patch(api=agent, labels=None, **status):
        body = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name, "labels": labels or {}}}
        path = f"/api/v1/nodes/{node.name}/status"
        return refusal(api, "PATCH", path, {**body, "status": status}, fieldManager="devlet", force="true")

    def publish(name, **fields):
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": "accepted.example.com", "nodeName": node.name, "pool": pool, **fields}
        path = f"/apis/{agent.version_of('ResourceSlice')}/resourceslices"
        return refusal(agent, "POST", path, {"metadata": {"name": "s"}, "spec": spec})

    def warnings():
        policies = cluster.api.find("ValidatingAdmissionPolicy", labels="app.kubernetes.io/instance=y")
        return [each.get("status", {}).get("typeChecking") for each in policies]

    count, beyond = {"accepted.example.com/y": 3}, "nothing of its node but status.allocatable"
    # The API server takes a moment to load a new policy.
    harness.wait_for("the slices' policy to apply", lambda: "named after its node" in publish("other"))
    harness.wait_for("the node's policy to apply", lambda: beyond in patch(labels={"a": "b"}))
    assert (publish(node.name), patch(allocatable=count)) == ("", "")
    # As the agent asks which features the server keeps.
    counters = {"counters": {"c": {"value": "1"}}}
    device = {
        "name": "d",
        "capacity": {"c": {"value": "1"}},
        "allowMultipleAllocations": True,
        "taints": [{"key": "a.io/t", "effect": "NoSchedule"}],
        "consumesCounters": [{"counterSet": "s", **counters}],
    }
    assert publish(node.name, devices=[device], sharedCounters=[{"name": "s", **counters}]) == ""
    assert beyond in patch(conditions=[{"type": "Ready", "status": "False"}])
    assert "only the counts of its own resources" in patch(allocatable={"other.example.com/y": 3})
    assert "only with the token of a pod" in patch(client(), allocatable=count)
    harness.wait_for("the policies' types to be checked", lambda: None not in warnings())
    assert warnings() == [{}] * 4


def test_policy_keeps_an_agent_to_its_own_entries_in_the_claims_of_its_own_node(cluster, node, namespace, policed):
    bound = [f"--namespace={namespace.name}", "--bound-object-kind=Node", f"--bound-object-name={node.name}"]
    agent = cluster.api.with_token(node.run("kubectl", "create", "token", "y", *bound).strip())
    ours, theirs = ({"driver": name, "pool": "p", "device": "d"} for name in ("accepted.example.com", "other.io"))

    def write(api, claim, manager, status, **query):
        body = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": claim}}
        path = f"/apis/resource.k8s.io/v1/namespaces/{namespace.name}/resourceclaims/{claim}/status"
        api.request("PATCH", path, {**body, "status": status}, fieldManager=manager, force="true", **query)

    def refusal(claim, manager="devlet", **status):
        try:
            write(agent, claim, manager, status, dryRun="All")
        except harness.ApiError as error:
            return str(error)
        return ""

    for claim, where in {"here": node.name, "there": "elsewhere"}.items():
        namespace.apply(harness.claim(claim, "any", count=2))
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [where]}]}
        results = [{"request": "device", **device} for device in (ours, theirs)]
        allocation = {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}}
        write(cluster.api, claim, "scheduler", {"allocation": allocation})
    namespace.apply(harness.claim("waiting", "any"))
    harness.wait_for("the policy to apply", lambda: "on its own node" in refusal("there", devices=[ours]))
    harness.wait_for("the role to apply", lambda: refusal("here", devices=[ours]) == "")
    assert "on its own node" in refusal("waiting")
    assert "entries of its own drivers" in refusal("here", devices=[theirs])

    write(cluster.api, "here", "other", {"devices": [{**theirs, "data": {"a": 1}}]})
    assert refusal("here", devices=[{**ours, "data": {"b": 2}}]) == ""
    assert "entries of its own drivers" in refusal("here", devices=[{**theirs, "data": {"a": 2}}])
    assert "entries of its own drivers" in refusal("here", manager="other")
    assert "but status.devices" in refusal("here", reservedFor=[{"resource": "pods", "name": "p", "uid": "u"}])
