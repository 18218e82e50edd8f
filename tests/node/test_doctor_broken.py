"""The doctor on pods and nodes that look fine to Kubernetes, or whose trouble Kubernetes does not explain."""

import json
import sys

import pytest

from dev import harness
from devlet.doctor.containers import seconds_since
from tests.node.test_doctor import doctor, findings  # noqa: F401
from tests.node.test_host_driver import DIALOUT, FULL, make_node, selector

# ruff: noqa: F811

pytestmark = pytest.mark.slow

USER = {"runAsUser": 1000, "runAsGroup": 1000}
FRAIL = """
import os, devlet

class Frail(devlet.Driver):
    name = {name!r}

    def start(self):
        if os.environ.get("TROUBLE") == "start":
            raise RuntimeError("it has no firmware")
        if os.environ.get("TROUBLE") == "crash":
            os._exit(9)

    def discover(self):
        return [devlet.Device("a", "card", fault=os.environ.get("FAULT"))]
"""


@pytest.fixture
def why(doctor, namespace, tmp_path):
    """The doctor's report on a pod. With an empty host root it sees no agent or process, as on a workstation."""

    def ask(pod, *, local=False):
        place = ["--node-name", "node-1"] if local else ["--host-root", tmp_path, "--node-name", "laptop"]
        return doctor("--pod", f"{namespace.name}/{pod}", *place)

    return ask


@pytest.fixture
def sticks(cluster, node, namespace, driver, config):
    """Serves a resource of one device for each name. Returns a function that makes a pod which holds one."""

    def pod(name, resource=None, **spec):
        if name.startswith("claim"):
            namespace.apply(harness.claim(name, driver, cel=selector(driver, resource or name)))
            return harness.pod(name, claims=[name], **spec)
        return harness.pod(name, limits={f"{driver}/{resource or name}": 1}, **spec)

    def serve(*names):
        node.path("/dev/sticks").mkdir()
        for name in names:
            make_node(node.path(f"/dev/sticks/{name}"))
        rules = {name: {"path": f"/dev/sticks/{name}*", "containerPath": "/dev/stick"} for name in names}
        cluster.start_agent("--config", config({"type": "host", "name": driver, "resources": rules}))
        for name in names:
            cluster.wait_allocatable(f"{driver}/{name}", 1)
        return pod

    yield serve
    node.run("rm", "-rf", "/dev/sticks")


def is_ok(checks):
    return ("pod", "ok") in [(each["check"], each["result"]) for each in checks]


def wait_node_events(cluster, namespace, text, count):
    namespace.wait_for(text, lambda: str(cluster.api.find("Event", "default")).count(text) == count)


def wait_restarts(namespace, *pods):
    for pod in pods:
        namespace.wait_for(f"{pod} to crash again", lambda pod=pod: namespace.container(pod)["restartCount"] >= 2, 120)


def test_denied_access_and_crash_loops_get_their_own_causes(namespace, sticks, why):
    pod = sticks(
        "limit-quiet", "limit-member", "limit-denied", "limit-other", "claim-user", "claim-path", "claim-other"
    )
    always = {"restartPolicy": "Always"}
    namespace.run(
        pod("limit-quiet", securityContext=USER),
        pod("limit-member", securityContext={**USER, "supplementalGroups": [DIALOUT]}),
        pod("claim-user", securityContext=USER),
        pod("limit-denied", script="head -c1 /dev/stick", securityContext=USER, **always),
        pod("claim-path", script="head -c1 /dev/ttyUSB0", **always),
        *(pod(name, script="echo bad password; exit 3", **always) for name in ("limit-other", "claim-other")),
    )
    assert (
        f"/dev/stick has owner 0, group {DIALOUT} and mode 0660" in findings(why("limit-quiet", local=True))["access"]
    )
    assert not is_ok(why("limit-quiet"))
    assert is_ok(why("limit-member", local=True))
    assert is_ok(why("claim-user", local=True))

    wait_restarts(namespace, "limit-denied", "claim-path", "limit-other", "claim-other")
    for name, check, text in [
        ("limit-denied", "access", "/dev/stick: Permission denied"),
        ("claim-path", "device", "/dev/ttyUSB0: No such file"),
        ("limit-other", "container", "exit status 3"),
        ("claim-other", "container", "exit status 3"),
    ]:
        found = findings(why(name))
        assert (list(found), text in found.get(check, "")) == ([check], True), (name, found)


def test_unplugged_device_and_missing_driver_are_found(cluster, node, namespace, driver, sticks, why):
    pod = sticks("limit-a", "claim-a", "limit-b", "claim-b")
    make_node(node.path("/dev/sticks/limit-a2"))
    cluster.wait_allocatable(f"{driver}/limit-a", 2)
    again = {"restartPolicy": "Always"}
    namespace.run(pod("limit-a"), pod("claim-a"), pod("limit-b", **again), pod("claim-b", **again))
    assert is_ok(why("claim-a"))

    devices = json.loads(node.run(sys.executable, "-m", "devlet", "status", "-o", "json"))["drivers"][0]["devices"]
    [spare] = [each["id"] for each in devices if each["state"] == "free"]
    for path in node.path("/dev/sticks").iterdir():
        if f"sticks/{path.name}" != spare:
            path.unlink()
    wait_node_events(cluster, namespace, f"{driver} on node-1 is unusable", 4)
    cluster.wait_allocatable(f"{driver}/limit-a", 1)
    for name in ("limit-a", "claim-a"):
        for local in (False, True):
            found = findings(why(name, local=local))
            assert (list(found), "no longer found" in found.get("device", "")) == (["device"], True), (name, found)

    for name in ("limit-b", "claim-b"):
        namespace.kill_container(name)
    for name in ("limit-b", "claim-b"):
        namespace.wait_for(f"{name} to wait", lambda name=name: "waiting" in namespace.container(name)["state"])
        found = findings(why(name))
        assert ("no longer found" in str(found), "container" in found) == (True, False), (name, found)

    [agent] = cluster.agents
    agent.kill()
    cluster.api.delete("Pod", "claim-a", namespace.name)
    namespace.delete("limit-a")  # a limit needs no driver to end
    found = namespace.wait_for("the pod to be overdue", lambda: findings(why("claim-a", local=True)))
    assert (driver in found["terminating"], "does not answer" in found["agent"]) == (True, True)
    assert driver in findings(why("claim-a"))["terminating"]


def test_replugged_device_is_a_finding_for_the_containers_that_have_its_old_node(
    cluster, node, namespace, sticks, doctor, why
):
    pod, names = sticks("limit-a", "claim-a"), ("limit-a", "claim-a")
    namespace.run(*map(pod, names))
    # An event's time has whole seconds, and must be later than the container's start.
    started = max(namespace.container(name)["state"]["running"]["startedAt"] for name in names)
    namespace.wait_for("the next second", lambda: seconds_since(started) > 1)
    for name in names:
        make_node(node.path("/dev/sticks/new"), FULL)
        node.path("/dev/sticks/new").rename(node.path(f"/dev/sticks/{name}"))
    for name in names:
        namespace.wait_event(name, "DeviceStale")
        for local in (False, True):
            found = findings(why(name, local=local))
            assert (list(found), "restart" in found.get("device", "")) == (["device"], True), (name, found)
    assert "stale" in findings(doctor())["device"]


def test_cordon_explains_a_pending_pod_and_is_no_failure(cluster, node, namespace, driver, sticks, doctor, why):
    pod = sticks("limit-held", "claim-held", "limit-waits", "claim-waits")
    namespace.run(pod("limit-held"), pod("claim-held"))
    devlet = sys.executable, "-m", "devlet"
    for device in json.loads(node.run(*devlet, "status", "-o", "json"))["drivers"][0]["devices"]:
        node.run(*devlet, "cordon", driver, device["id"], "--reason", "new firmware")
    cluster.wait_allocatable(f"{driver}/limit-waits", 0)
    wait_node_events(cluster, namespace, f"{driver} on node-1 is cordoned", 4)
    namespace.apply(pod("limit-waits"), pod("claim-waits"))

    assert "cordoned" in node.run(*devlet, "status")  # which raises unless the exit status is 0
    assert findings(doctor()) == {}
    for api in ("limit", "claim"):
        assert "new firmware" in findings(why(f"{api}-waits"))["fault"]
        assert findings(why(f"{api}-held")) == {}


def test_node_fails_while_a_driver_cannot_start_or_crashes_or_has_a_fault(
    cluster, node, driver, mock_config, doctor, tmp_path
):
    def status():
        printed = node.run("sh", "-c", '"$0" -m devlet status; echo $?', sys.executable)
        return int(printed.split()[-1]), printed

    def assert_fails(check, text):
        code, printed = harness.wait_for(text, lambda: text in (found := status())[1] and found)
        assert (code, text in findings(doctor())[check]) == (1, True), printed

    cluster.start_agent("--config", mock_config)
    (tmp_path / "frail.py").write_text(FRAIL.format(name=f"frail-{driver}"))
    frail = f"{tmp_path}/frail.py:Frail"
    assert (status()[0], findings(doctor())) == (0, {})

    for env, check, text in [
        ({"TROUBLE": "start"}, "agent", "no firmware"),
        ({"FAULT": "too hot"}, "fault", "too hot"),
    ]:
        agent = cluster.start_agent(frail, env=env, wait=False)
        assert_fails(check, text)
        agent.terminate()
    assert status()[0] == 0

    for _ in range(3):
        agent = cluster.start_agent(frail, env={"TROUBLE": "crash"}, wait=False)
        harness.wait_for("the crash", lambda agent=agent: not agent.running)
    assert_fails("agent", "does not answer")
    cluster.start_agent(frail)
    assert_fails("agent", "3 times")


def test_cluster_view_gives_the_cause_after_the_events_have_expired(
    cluster, image, namespace, driver, mock_config, run_both_ways, doctor, tmp_path, request
):
    install = harness.Install(cluster, "doctor-view")
    request.addfinalizer(install.remove)
    request.addfinalizer(lambda: namespace.delete(*namespace.pods()))  # first, since a claim needs its driver to end
    install.apply_manifests("--config", mock_config, "--cluster-view")
    agent = install.wait_ready()["metadata"]["name"]
    run_both_ways(0)
    held = {"limit-0": namespace.env("limit-0")["MOCK_CARD"], "claim-0": namespace.env("claim-0")["MOCK_CHIP"]}
    for id in held.values():
        install.kubectl("exec", agent, "--", "devlet", "mock", "fail", driver, id, "--reason", "too hot")
    wait_node_events(cluster, namespace, f"{driver} on node-1 is unusable", 2)
    cluster.node.run("kubectl", "delete", "events", "-n", "default", "--field-selector", "source=devlet")
    for pod, id in held.items():
        flags = ["--pod", f"{namespace.name}/{pod}", "--host-root", tmp_path, "--agent-namespace", install.name]
        found = namespace.wait_for("the finding", lambda flags=flags: findings(doctor(*flags)))
        assert f"{id} of {driver} on node-1 is unusable: too hot" in found["device"]


def test_agents_pod_that_crashes_before_it_has_a_socket_is_found(cluster, image, namespace, mock_config, doctor):
    install = harness.Install(cluster, "doctor-crash")
    try:
        install.apply_manifests("--config", mock_config)
        install.kubectl("set", "env", f"daemonset/{install.name}", "DEVLET_CONFIG=/etc/devlet/gone.yaml")
        namespace.wait_for("the finding", lambda: "gone.yaml" in findings(doctor()).get("agent", ""), 120)
    finally:
        install.remove()
