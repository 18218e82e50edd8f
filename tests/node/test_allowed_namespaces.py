"""`allowedNamespaces` against a real API server, scheduler and kubelet, and the quota keys of docs/config.md."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.harness.api import ApiError

PAGE = Path(__file__).parents[2] / "docs/config.md"


@pytest.fixture
def guest(cluster, namespace):
    guest = harness.Namespace(cluster, f"guest-{namespace.name}")
    yield guest
    guest.delete(*guest.pods())


@pytest.fixture
def apply_policies(cluster, namespace):
    """Applies a config's classes and its policies for namespaces, and removes them after the test."""
    applied = []

    def apply(file):
        version = cluster.api.version_of("DeviceClass").partition("/")[2]
        flags = ["--image=i", f"--name={namespace.name}", f"--config={file}", f"--resource-api={version}"]
        for each in yaml.safe_load_all(subprocess.check_output([sys.executable, "-m", "devlet", "manifests", *flags])):
            if each["kind"] == "DeviceClass" or ".allowed-" in each["metadata"]["name"]:
                namespace.apply(each)
                applied.append(each)

    yield apply
    for each in reversed(applied):
        cluster.api.delete(each["kind"], each["metadata"]["name"])


def refusal(namespace, body):
    """Why the API server refuses the object, or None if it creates it. The object does not stay."""
    try:
        namespace.apply(body)
    except ApiError as error:
        return str(error)
    namespace._api.delete(body["kind"], body["metadata"]["name"], namespace.name, force=True)
    return None


def allocation_refusal(cluster, namespace, driver, device):
    """Why the API server would refuse the scheduler if it gave the device to the claim `trial`, or None."""
    path = f"/apis/{cluster.api.version_of('ResourceClaim')}/namespaces/{namespace.name}/resourceclaims/trial"
    result = {"request": "device", "driver": driver, "pool": cluster.node.name, "device": device}
    claim = {
        **json.loads(cluster.api.request("GET", path)),
        "status": {"allocation": {"devices": {"results": [result]}}},
    }
    try:
        cluster.api.request("PUT", f"{path}/status", claim, dryRun="All")
    except ApiError as error:
        assert "may not use" in str(error)
        return str(error)
    return None


def unschedulable(limits=None, **spec):
    return harness.pod("probe", limits=limits, nodeSelector={"no": "node"}, **spec)


@pytest.mark.matrix
def test_other_namespace_is_refused_at_admission(cluster, namespace, guest, driver, config, apply_policies):
    home, lock, vol = namespace.name, f"lock.{driver}", f"vol.{driver}"
    aliases = {"lock": f"alias.{driver}/lock"} if cluster.api.version_of("DeviceClass").endswith("/v1") else {}
    file = config(
        {
            "type": "mock",
            "name": driver,
            "resources": {"lock": {}, "lock-free": {}, "plug": {}},
            "extendedResources": aliases,
            "allowedNamespaces": {"l[n-p]ck*": ["tes?-*"], "lock-free": ["*"]},
        },
        {"type": "volumes", "name": vol, "when": {"names": "a"}, "allowedNamespaces": {"vol-2": [guest.name]}},
        {"type": "volumes", "name": vol, "when": {"names": "b"}, "allowedNamespaces": {"vol-*": [home]}},
        {"type": "volumes", "name": vol, "when": {"names": "c"}},
    )
    cluster.start_agent("--config", file)
    apply_policies(file)
    init = [{"name": "i", "image": "i", "resources": {"limits": {f"{driver}/lock": 1}}}]
    restricted = [
        unschedulable({f"{driver}/lock": 1}),
        *(unschedulable({alias: 1}) for alias in aliases.values()),
        unschedulable({f"{vol}/vol-1": 1}),
        unschedulable(initContainers=init),
        harness.claim("probe", lock),
        harness.claim_template("probe", lock),
    ]
    if cluster.has_gate("DRAPrioritizedList"):
        either = harness.first_available("r", harness.request("a", f"plug.{driver}"), harness.request("b", lock))
        restricted.append(harness.claim("probe", driver, requests=[either]))
    open_to_all = [
        unschedulable(),
        unschedulable({f"{driver}/plug": 1, f"{driver}/lock-free": 1, f"{driver}/lock": 0, f"{vol}/vol-2": 1}),
        harness.claim("probe", f"plug.{driver}"),
    ]
    if cluster.has_gate("DRAAdminAccess"):
        guest.allow_admin_access()
        assert refusal(guest, harness.claim("probe", lock, adminAccess=True)) is None
    for body in restricted:
        assert f"{guest.name} may not use" in guest.wait_for("the policy", lambda body=body: refusal(guest, body))
    assert [refusal(namespace, body) for body in restricted] == [None] * len(restricted)
    assert [refusal(guest, body) for body in open_to_all] == [None] * len(open_to_all)

    # A class of the whole driver does not say which resource it leads to, so it is the allocation that is refused.
    def through_broad_class(name):
        claim = harness.claim(name, driver, cel=f"device.attributes['{driver}'].resource == 'lock'")
        return claim, harness.pod(name, claims=[name])

    guest.apply(harness.claim("trial", driver))
    guest.wait_for("the policy to see the slices", lambda: allocation_refusal(cluster, guest, driver, "lock-0"))
    assert allocation_refusal(cluster, guest, driver, "plug-0") is None
    guest.apply(*through_broad_class("broad"))
    guest.wait_for("its refusal", lambda: any("may not use devices of" in event for event in guest.events("broad")))
    assert guest.allocated("broad") == []
    namespace.apply(*through_broad_class("rightful"))
    namespace.wait_phase("rightful", "Running")


def test_quota_on_the_limit_does_not_count_claims_and_the_manuals_second_key_does(namespace, driver):
    [text] = (block for block in re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL) if "Quota" in block)
    quota = yaml.safe_load(text.replace("small.gpu.example.com", driver).replace("gpu.example.com", driver))
    by_limit, by_claim = quota["spec"]["hard"]

    def refusals(*keys):
        namespace.apply({**quota, "spec": {"hard": {key: quota["spec"]["hard"][key] for key in keys}}})
        status = lambda: namespace.get("ResourceQuota", "gpus").get("status", {})  # noqa: E731
        namespace.wait_for("the quota", lambda: set(status().get("used", ())) == set(keys))
        asking = [unschedulable({f"{driver}/small": 2}), harness.claim("probe", driver, count=2)]
        return ["exceeded quota" in (refusal(namespace, body) or "") for body in asking]

    assert refusals(by_limit) == [True, False]
    namespace.wait_for("the second key to count", lambda: refusals(by_limit, by_claim) == [True, True])


def test_other_namespace_is_refused_on_the_node_and_a_holder_keeps_its_device(
    cluster, namespace, guest, driver, config
):
    def write(*allowed):
        resources = {"card": {"count": 3}, "chip": {}}
        return config({"type": "mock", "name": driver, "resources": resources, "allowedNamespaces": {"c*": allowed}})

    card = {f"{driver}/card": 1}
    agent = cluster.start_agent("--config", write(namespace.name))
    cluster.wait_allocatable(f"{driver}/card", 3)
    by_init = harness.pod("init", limits=card)
    by_init["spec"]["initContainers"] = [{**by_init["spec"]["containers"][0], "name": "first", "command": ["true"]}]
    namespace.run(by_init, harness.pod("holder", limits=card, restartPolicy="Always"))

    chip = harness.claim("chip", driver, cel=f"device.attributes['{driver}'].resource == 'chip'")
    guest.apply(chip, harness.pod("claim", claims=["chip"]), harness.pod("limit", limits=card))
    for pod in ("claim", "limit"):
        guest.wait_for("its refusal", lambda pod=pod: any("may not use" in event for event in guest.events(pod)))
        assert guest.get("Pod", pod)["status"]["phase"] == "Pending"

    write("nobody")
    namespace.wait_for("the edit", lambda: "allowedNamespaces have changed" in agent.log)
    namespace.restart_containers("holder")
    namespace.exec("holder", "test -c /dev/mock/$MOCK_CARD")


@pytest.mark.gates
def test_limit_that_dra_serves_is_refused_on_the_node(cluster, namespace, guest, driver, config):
    if not cluster.has_gate("DRAExtendedResource"):
        pytest.skip("the gate DRAExtendedResource is off")
    limits = {f"{driver}/gpu": 1}
    entry = {"type": "mock", "name": driver, "api": "dra", "resources": {"gpu": {"count": 2}}}
    cluster.start_agent("--config", config({**entry, "allowedNamespaces": {"gpu": [namespace.name]}}))
    namespace.apply(harness.device_class(driver, extendedResourceName=f"{driver}/gpu"))

    namespace.run(harness.pod("rightful", limits=limits))
    guest.apply(harness.pod("other", limits=limits))
    assert "may not use" in guest.wait_event("other", "FailedPrepareDynamicResources")
