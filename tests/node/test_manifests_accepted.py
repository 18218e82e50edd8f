"""What a real API server makes of the manifests. No agent runs here."""

import pytest
import yaml
from typer.testing import CliRunner

import harness
from devlet.cli.app import app
from devlet.deploy.text import as_yaml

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
def printed(tmp_path, namespace):
    def write(asks="", *flags):
        (tmp_path / "devlet.yaml").write_text(CONFIG)
        (tmp_path / "needy.py").write_text(NEEDY % asks)
        place = [f"--config={tmp_path}/devlet.yaml", f"--namespace={namespace.name}", "--name=y", "--image=none"]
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

    def publish(name):
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": "accepted.example.com", "nodeName": node.name, "pool": pool}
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
    assert beyond in patch(conditions=[{"type": "Ready", "status": "False"}])
    assert "only the counts of its own resources" in patch(allocatable={"other.example.com/y": 3})
    assert "only with the token of a pod" in patch(client(), allocatable=count)
    harness.wait_for("the policies' types to be checked", lambda: None not in warnings())
    assert warnings() == [{}, {}]
