"""The manifests grant each right that the agent needs and no other, and keep it to its own node."""

import json
import subprocess

import pytest
import yaml

from dev import harness

DRIVER = "rights.example.com"
SOURCE = f"""
import devlet


class Cards(devlet.Driver):
    name = "{DRIVER}"

    def discover(self):
        yield devlet.Device("sound", "card")
        yield devlet.Device("cracked", "card", fault="it is cracked")

    def prepare(self, allocation):
        allocation.report(allocation.devices[0], data={{"warm": True}})
"""
# Each right, and what the agent says without it.
NEEDS = {
    ("get", "nodes"): "allow 'get' on nodes",
    ("patch", "nodes/status"): "allow 'patch' on nodes/status",
    ("create", "events"): "allow 'create' on events",
    ("get", "resourceclaims"): 'cannot get resource "resourceclaims"',
    ("patch", "resourceclaims/status"): "resourceclaims/status",
    **{
        (verb, "resourceslices"): f'cannot {verb} resource "resourceslices"'
        for verb in ("list", "watch", "create", "update", "delete")
    },
}


def slice_of(name, node, driver=DRIVER):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool}
    return {"kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "cards.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def granted(cluster, source):
    """The printed roles, as one rule for each verb and resource."""
    command = harness.Install(cluster, "rights").manifests_command(f"{source}:Cards")
    objects = yaml.safe_load_all(subprocess.run(command, check=True, capture_output=True).stdout)
    return {
        (verb, resource): {**rule, "verbs": [verb], "resources": [resource]}
        for role in objects
        if role["kind"] in ("Role", "ClusterRole")
        for rule in role["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def use_every_right(cluster, namespace, driver):
    """Gives a running agent cause for each of its requests. Yields each effect to wait for."""
    api, node = cluster.api, cluster.node.name

    def published():
        return [each for each in cluster.slices(driver) if each["spec"].get("devices")]

    def events():
        return [event["message"] for event in api.find("Event", "default", fields="reason=DeviceFailed")]

    yield "a slice that its node owns", lambda: any("ownerReferences" in each["metadata"] for each in published())
    yield "an event for the faulty device", lambda: any(driver in message for message in events())
    api.apply(slice_of("stray", node, driver))
    yield "the end of a stray slice", lambda: not api.get("ResourceSlice", "stray")
    [emptied] = published()
    emptied["spec"]["devices"] = []
    path = f"/apis/{api.version_of('ResourceSlice')}/resourceslices/{emptied['metadata']['name']}"
    api.request("PUT", path, emptied)
    yield "the repair of its slice", published
    yield "the kubelet's count", lambda: cluster.allocatable(f"{driver}/card") == 1
    namespace.apply(harness.claim("card", driver), harness.pod("user", claims=["card"]))
    yield "the pod to run", lambda: namespace.get("Pod", "user")["status"]["phase"] == "Running"
    yield "the claim's status", lambda: namespace.get("ResourceClaim", "card")["status"].get("devices")


def test_manifests_grant_no_right_that_is_not_shown_to_be_needed(granted):
    # Only Kubernetes 1.36 asks for the first, so the simulator shows the need. Only an agent in a pod needs the second,
    # which `test_agent_in_its_pod_adopts_a_claim_only_once_it_may_list_claims` shows.
    shown_elsewhere = {("associated-node:patch", "resourceclaims/driver"), ("list", "resourceclaims")}
    assert granted.keys() - NEEDS.keys() == shown_elsewhere


@pytest.mark.parametrize(("verb", "resource"), NEEDS)
def test_agent_names_the_right_that_it_lacks(cluster, namespace, driver, config, source, granted, verb, resource):
    assert (verb, resource) in granted, f"the manifests must allow '{verb}' on {resource}"
    named = {"name": namespace.name}
    rules = [rule for right, rule in granted.items() if right != (verb, resource)]
    account = {"kind": "ServiceAccount", "name": "default", "namespace": namespace.name}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", **named}
    namespace.apply(
        {"kind": "ClusterRole", "metadata": named, "rules": rules},
        {"kind": "ClusterRoleBinding", "metadata": named, "roleRef": role, "subjects": [account]},
    )
    settings = config({"type": f"{source}:Cards", "name": driver})
    credentials = yaml.safe_load(cluster.node.run("kubectl", "config", "view"))
    token = cluster.node.run("kubectl", "create", "token", "default", "--namespace", namespace.name)
    credentials["users"][0]["user"] = {"token": token.strip()}
    kubeconfig = settings.with_name("kubeconfig")
    kubeconfig.write_text(yaml.safe_dump(credentials))
    agent = cluster.start_agent("--config", settings, "--kubeconfig", kubeconfig, wait=False)

    def complained():
        return NEEDS[verb, resource] in agent.log

    try:
        for what, done in use_every_right(cluster, namespace, driver):
            namespace.wait_for(what, lambda done=done: complained() or done())
            if complained():
                break
        namespace.wait_for(f"a complaint about '{verb}' on {resource}", complained)
    finally:
        cluster.api.delete("ResourceSlice", "stray")


@pytest.fixture(scope="module")
def install(cluster, image, source):
    install = harness.Install(cluster, "rights")
    try:
        install.apply_manifests(f"{source}:Cards")
        yield install
    finally:
        install.remove()


def test_agent_in_its_pod_has_every_right_that_it_uses(cluster, install, namespace):
    pod = install.wait_ready()

    def unrefused():
        log = install.log(pod)
        lacking = [f"'{verb}' on {resource}" for (verb, resource), text in NEEDS.items() if text in log]
        assert not lacking, f"the manifests must allow {', '.join(lacking)}\n{log}"
        return True

    for what, done in use_every_right(cluster, namespace, DRIVER):
        harness.wait_for(what, lambda done=done: unrefused() and done(), explain=install.describe)
    assert unrefused()


def test_agent_in_its_pod_adopts_a_claim_only_once_it_may_list_claims(cluster, node, install, namespace, granted):
    namespace.apply(harness.claim("card", DRIVER))
    namespace.run(harness.pod("user", claims=["card"]))
    role = {"kind": "ClusterRole", "metadata": {"name": f"{install.name}.{install.name}"}}
    namespace.apply({**role, "rules": [rule for right, rule in granted.items() if right != ("list", "resourceclaims")]})
    for file in node.path(f"/var/lib/kubelet/plugins/{DRIVER}").glob("ledger.db*"):
        file.unlink()
    install.kubectl("delete", "pod", install.wait_ready()["metadata"]["name"])

    def is_refused():
        return any('cannot list resource "resourceclaims"' in install.log(pod) for pod in install.pods())

    namespace.wait_for("the agent's complaint", is_refused)
    namespace.apply({**role, "rules": list(granted.values())})
    status = install.kubectl(
        "exec", install.wait_ready()["metadata"]["name"], "--", "sh", "-c", "devlet status -ojson || true"
    )
    holders = [each["claim"] for device in json.loads(status)["drivers"][0]["devices"] for each in device["holders"]]
    assert holders == [f"{namespace.name}/card"]


@pytest.fixture
def elsewhere(cluster):
    """A node with no kubelet. It has no labels either, so it gets no pod of the DaemonSet."""
    cluster.api.apply({"kind": "Node", "metadata": {"name": "elsewhere"}})
    yield "elsewhere"
    cluster.api.delete("Node", "elsewhere")
    cluster.api.delete("ResourceSlice", "theirs")


def test_agents_token_writes_for_its_own_node_and_for_no_other(cluster, node, install, elsewhere):
    bound = ["--bound-object-kind=Pod", f"--bound-object-name={install.wait_ready()['metadata']['name']}"]
    agent = cluster.api.with_token(install.kubectl("create", "token", install.name, *bound).strip())
    slices = f"/apis/{agent.version_of('ResourceSlice')}/resourceslices"

    def refusal(method, path, body=None, **query):
        """A dry run passes through authorization and admission like any write."""
        try:
            agent.request(method, path, body, dryRun="All", **query)
        except harness.ApiError as error:
            return str(error)
        return ""

    def create(*arguments):
        return refusal("POST", slices, slice_of("new", *arguments))

    def count(name, resource):
        body = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name},
            "status": {"allocatable": {resource: 7}},
        }
        return refusal("PATCH", f"/api/v1/nodes/{name}/status", body, fieldManager="devlet", force="true")

    # The API server takes a moment to load a new policy.
    harness.wait_for("the policies to apply", lambda: create(elsewhere) and count(elsewhere, f"{DRIVER}/card"))
    assert create(node.name) == ""
    assert "only the slices of the node that it runs on" in create(elsewhere)
    assert "only the slices of its own drivers" in create(node.name, "other.example.com")

    theirs = cluster.api.apply(slice_of("theirs", elsewhere))
    theirs["spec"]["pool"]["generation"] += 1
    assert "only the slices of the node that it runs on" in refusal("PUT", f"{slices}/theirs", theirs)
    assert "only the slices of the node that it runs on" in refusal("DELETE", f"{slices}/theirs")

    assert count(node.name, f"{DRIVER}/card") == ""
    assert "its own node only" in count(elsewhere, f"{DRIVER}/card")
    assert "only the counts of its own resources" in count(node.name, "cpu")
