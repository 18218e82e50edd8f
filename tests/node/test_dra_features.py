"""Each test holds on any release: it checks the feature where the cluster has it, and the fallback where not."""

import json
import sys

import pytest

from dev import harness

pytestmark = [pytest.mark.matrix, pytest.mark.gates]


@pytest.fixture
def serve(cluster, config, driver):
    def start(gpu, **keys):
        return cluster.start_agent(
            "--config", config({"type": "mock", "name": driver, "resources": {"gpu": gpu}, **keys})
        )

    return start


@pytest.fixture
def mock(node, driver):
    return lambda action, id: node.run(sys.executable, "-m", "devlet", "mock", action, driver, id)


@pytest.fixture
def claiming(namespace, driver):
    """Makes a claim, and returns a pod of the same name that has it."""

    def make(name, resource=None, **request):
        cel = resource and f"device.attributes['{driver}'].resource == '{resource}'"
        namespace.apply(harness.claim(name, driver, cel=cel, **request))
        return harness.pod(name, claims=[name])

    return make


def waits(namespace, pod):
    namespace.apply(pod)
    name = pod["metadata"]["name"]
    namespace.wait_event(name, "FailedScheduling")
    return namespace.allocated(name) == []


def health(namespace, pod):
    statuses = namespace.container(pod).get("allocatedResourcesStatus", ())
    return [resource["health"] for status in statuses for resource in status.get("resources", ())]


def test_fault_shows_in_its_holders_status_and_the_next_claim_avoids_it(
    cluster, namespace, driver, serve, mock, claiming
):
    serve({"count": 3})
    namespace.run(claiming("holder"))
    assert namespace.env("holder")["MOCK_GPU"] == "gpu-0"

    mock("fail", "gpu-0")
    mock("fail", "gpu-1")

    tainted = {name: bool(device.get("taints")) for name, device in cluster.devices(driver).items()}
    faulty = {"gpu-0": True, "gpu-1": True} if cluster.has_gate("DRADeviceTaints") else {}
    assert tainted == {**faulty, "gpu-2": False}
    namespace.run(claiming("next"))
    assert namespace.env("next")["MOCK_GPU"] == "gpu-2"
    if cluster.minor >= 34 and cluster.has_gate("ResourceHealthStatus"):
        namespace.wait_for("the fault in the pod's status", lambda: health(namespace, "holder") == ["Unhealthy"])
        mock("heal", "gpu-0")
        namespace.wait_for("the recovery in the pod's status", lambda: health(namespace, "holder") == ["Healthy"])


def test_holder_of_an_unplugged_device_is_evicted_with_or_without_taints(cluster, namespace, serve, mock, claiming):
    agent = serve({"count": 1}, evictAfterSeconds=1)
    namespace.run(claiming("holder"))

    mock("unplug", "gpu-0")

    namespace.wait_for("the eviction", lambda: "holder" not in namespace.pods())
    assert ("evicted pod" in agent.log) != cluster.has_gate("DRADeviceTaints")


def test_halves_and_their_whole_never_run_together(cluster, namespace, driver, serve, claiming):
    agent = serve({"count": 1, "partitions": {"half": 2}})
    if not cluster.has_gate("DRAPartitionableDevices"):
        assert list(cluster.devices(driver)) == ["gpu-0"]
        assert "only partitions that cannot overlap" in agent.log
    else:
        namespace.run(claiming("left", "gpu-half"), claiming("right", "gpu-half"))
        assert waits(namespace, claiming("whole", "gpu"))
        namespace.delete("left", "right")
        namespace.wait_phase("whole", "Running")
        assert waits(namespace, claiming("late", "gpu-half"))
        namespace.delete("late", "whole")

    cluster.wait_allocatable(f"{driver}/gpu-half", 2)
    namespace.run(harness.pod("by-limit", limits={f"{driver}/gpu-half": 1}))
    cluster.wait_allocatable(f"{driver}/gpu", 0)
    assert waits(namespace, claiming("blocked", "gpu"))
    namespace.run(claiming("other", "gpu-half"))
    assert {namespace.env(pod)["MOCK_GPU_HALF"] for pod in ("by-limit", "other")} == {"gpu-0-half-0", "gpu-0-half-1"}


def test_three_shares_serve_three_holders_and_a_fourth_waits(cluster, namespace, driver, serve, claiming):
    serve({"count": 1, "shares": 3, "capacity": {"memory": "90Gi"}})
    single = cluster.has_gate("DRAConsumableCapacity")
    assert len(cluster.devices(driver)) == (1 if single else 3)
    cluster.wait_allocatable(f"{driver}/gpu", 3)

    namespace.run(harness.pod("by-limit", limits={f"{driver}/gpu": 1}))
    if single:
        assert waits(namespace, claiming("greedy", capacity={"requests": {"memory": "61Gi"}}))
    namespace.run(
        claiming("even"), claiming("small", **({"capacity": {"requests": {"memory": "4Gi"}}} if single else {}))
    )

    gib = [int(namespace.env(pod)["MOCK_GPU_CAPACITY_MEMORY"]) / 2**30 for pod in ("by-limit", "even", "small")]
    assert gib == [30, 30, 4 if single else 30]
    assert waits(namespace, claiming("fourth"))
    namespace.delete("even")
    namespace.wait_phase("fourth", "Running")


def test_report_reaches_the_claims_status_and_the_metadata_file(cluster, namespace, driver, serve, claiming):
    report = {"data": {"firmware": 7}, "interfaceName": "net{index}", "ips": ["10.0.0.5/24"]}
    agent = serve({"count": 1, "shares": 2, "report": report}, metadataFile=True)
    network = {"interfaceName": "net0", "ips": ["10.0.0.5/24"]}

    namespace.run(claiming("one"))

    path = f"/var/run/kubernetes.io/dra-device-attributes/resourceclaims/one/device/{driver}-metadata.json"
    [device] = json.loads(namespace.exec("one", f"head -1 {path}"))["requests"][0]["devices"]
    assert (device["attributes"]["id"], device["networkData"]) == ({"string": "gpu-0"}, network)
    if not cluster.has_gate("DRAResourceClaimDeviceStatus"):
        namespace.wait_for("the warning", lambda: "reports are not shown" in agent.log)
        return
    [entry] = namespace.wait_for("the status", lambda: namespace.get("ResourceClaim", "one")["status"].get("devices"))
    assert (entry["data"], entry["networkData"]) == ({"firmware": 7}, network)
    assert [(each["type"], each["status"]) for each in entry["conditions"]] == [("Ready", "True")]


def test_every_kind_of_request_gets_its_devices(cluster, namespace, driver, serve, node):
    serve({"count": 4}, metadataFile=True)

    def request(name, *ids, **fields):
        return harness.request(name, driver, cel=f"device.attributes['{driver}'].id in {list(ids)}", **fields)

    last = request("c", "gpu-3")
    if cluster.has_gate("DRAPrioritizedList"):
        last = harness.first_available("c", request("missing", "gpu-9"), request("spare", "gpu-3"))
    two = [request("a", "gpu-0"), request("b", "gpu-1", "gpu-2", allocationMode="All")]
    namespace.apply(harness.claim("two", driver, requests=two), harness.claim("last", driver, requests=[last]))
    pods = harness.pod("all", claims=["two", "last"]), harness.pod("sharer", claims=["last"])
    if cluster.has_gate("ResourceHealthStatus"):  # that kubelet would list the device twice; see docs/dra.md
        namespace.run(pods[0])
    namespace.run(*pods)

    assert namespace.exec("all", "ls /dev/mock").split() == ["gpu-0", "gpu-1", "gpu-2", "gpu-3"]
    assert namespace.exec("sharer", "ls /dev/mock") == "gpu-3"
    path = f"/var/run/kubernetes.io/dra-device-attributes/resourceclaims/last/c/{driver}-metadata.json"
    [listed] = json.loads(namespace.exec("sharer", f"head -1 {path}"))["requests"]
    assert listed["name"] == ("c/spare" if cluster.has_gate("DRAPrioritizedList") else "c")
    if cluster.minor == 31 or cluster.has_gate("DRAAdminAccess"):
        namespace.allow_admin_access()
        namespace.apply(harness.claim("admin", driver, requests=[request("a", "gpu-0", adminAccess=True)]))
        namespace.run(harness.pod("admin", claims=["admin"]))
        assert namespace.exec("admin", "ls /dev/mock") == "gpu-0"
        assert "/admin" not in node.run(sys.executable, "-m", "devlet", "status", "-o", "json")


@pytest.mark.slow
def test_driver_that_prepares_before_binding_serves_a_pod_with_the_gate_off(cluster, namespace, driver, serve):
    assert not cluster.has_gate("DRADeviceBindingConditions"), "no set-up of the matrix has this gate"
    agent = serve({"count": 1}, prepareBeforeBinding=True)
    namespace.apply(harness.claim("card", driver))
    namespace.run(harness.pod("user", claims=["card"]))
    assert "bindingConditions" not in namespace.allocated("card")[0]
    assert "DRADeviceBindingConditions" in agent.log
