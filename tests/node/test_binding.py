"""Drivers with `prepare_before_binding`, on two nodes whose scheduler has binding conditions."""

import json
import time

import pytest
import yaml

from dev import harness

pytestmark = [pytest.mark.slow, pytest.mark.cluster(NODES="2", GATES="DRADeviceBindingConditions=true")]

# A test steers each node's driver through files in the driver's folder, and reads its journal there.
SOURCE = """
import time

import devlet


class Boards(devlet.Driver):
    prepare_before_binding = True

    def file(self, name):
        return self.host.path(self.host.directory) / name

    def note(self, hook, allocation):
        with self.file("journal").open("a") as journal:
            print(hook, allocation.devices[0].id, time.time(), file=journal)

    def discover(self):
        return [devlet.Device(id, "board") for id in ("b0", "b1")]

    def prepare(self, allocation):
        self.note("prepare", allocation)
        if self.file("broken").exists():
            raise devlet.Rejected("the board has no link")
        while self.file("flashing").exists():
            time.sleep(0.02)
        if self.file("seconds").exists():
            time.sleep(float(self.file("seconds").read_text()))
        allocation.report(allocation.devices[0], data={"flashed": True})
        self.note("ready", allocation)
        return devlet.Edits(env={"BOARD": allocation.devices[0].id})

    def release(self, allocation):
        self.note("release", allocation)
"""


class Boards:
    """The driver on one node."""

    def __init__(self, node, driver):
        self.folder = node.path(f"/var/lib/kubelet/plugins/{driver}/data")
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "journal").touch()

    def journal(self):
        return [line.split() for line in (self.folder / "journal").read_text().splitlines()]

    def hooks(self):
        return [hook for hook, _, _ in self.journal()]


@pytest.fixture
def serve(cluster, driver, config, tmp_path):
    (tmp_path / "boards.py").write_text(SOURCE)
    settings = config({"type": "boards.py:Boards", "name": driver})

    def start(node=cluster.node, *arguments):
        boards = Boards(node, driver)
        boards.agent = cluster.start_agent("--config", settings, *arguments, node=node)
        return boards

    start.config = settings
    return start


def conditions(namespace, claim):
    entries = namespace.get("ResourceClaim", claim)["status"].get("devices", ())
    return {each["type"] for entry in entries for each in entry["conditions"]}


def test_pod_whose_device_takes_two_minutes_starts_once_it_is_ready(namespace, driver, serve):
    boards = serve()
    (boards.folder / "seconds").write_text("120")
    namespace.apply(harness.claim("board", driver), harness.pod("user", claims=["board"]))
    namespace.wait_for("the binding", lambda: namespace.get("Pod", "user")["spec"].get("nodeName"), timeout=170)
    bound = time.time()
    namespace.wait_phase("user", "Running")
    ready = float(boards.journal()[-1][2])
    print(f"after its device was ready, bound in {bound - ready:.1f} s and Running in {time.time() - ready:.1f} s")

    assert boards.hooks() == ["prepare", "ready"]
    assert not any(event.startswith("Failed") for event in namespace.events("user"))
    assert namespace.env("user")["BOARD"] == namespace.allocated("board")[0]["device"]
    namespace.wait_for("the report", lambda: conditions(namespace, "board") == {"Prepared", "Ready"})
    namespace.run(harness.pod("second", claims=["board"]))
    namespace.delete("user", "second")
    assert boards.hooks() == ["prepare", "ready", "release"]


def test_pod_whose_device_fails_runs_on_the_other_node(cluster, namespace, driver, serve):
    broken, _ = map(serve, cluster.nodes)
    (broken.folder / "broken").touch()
    first = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}]}
    prefers = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": first}]}
    pod = harness.pod("user", claims=["board"], affinity={"nodeAffinity": prefers})
    began = time.time()
    namespace.apply(harness.claim("board", driver), pod)
    namespace.wait_for("the binding", lambda: namespace.get("Pod", "user")["spec"].get("nodeName"), timeout=120)

    assert namespace.wait_phase("user", "Running")["spec"]["nodeName"] == "node-2"
    print(f"Running after two failed devices in {time.time() - began:.1f} s")
    assert broken.hooks() == ["prepare", "release"] * 2
    assert any("no link" in event for event in namespace.events("user"))


@pytest.mark.parametrize("killed", [False, True])
def test_claim_that_is_never_bound_is_released(namespace, driver, serve, killed):
    boards = serve()
    (boards.folder / "flashing").touch()
    namespace.apply(harness.claim_template("board", driver), harness.pod("user", templates=["board"]))
    namespace.wait_for("the prepare", boards.hooks)
    if killed:
        boards.agent.kill()
    namespace.delete("user")
    (boards.folder / "flashing").unlink()
    if killed:
        boards.agent.start()

    namespace.wait_for("the release", lambda: "release" in boards.hooks())
    assert boards.hooks()[-1] == "release"


def test_pod_starts_although_the_agent_is_killed_in_its_prepare(namespace, driver, serve):
    boards = serve()
    (boards.folder / "flashing").touch()
    namespace.apply(harness.claim("board", driver), harness.pod("user", claims=["board"]))
    namespace.wait_for("the prepare", boards.hooks)
    boards.agent.kill()
    (boards.folder / "flashing").unlink()
    boards.agent.start()

    namespace.wait_phase("user", "Running")
    assert boards.hooks() == ["prepare", "prepare", "ready"]


def test_claim_that_loses_a_race_with_a_limit_moves_to_another_device(cluster, namespace, driver, serve):
    boards = serve()
    cluster.wait_allocatable(f"{driver}/board", 2)
    (both,) = cluster.slices(driver)
    namespace.run(harness.pod("limit", limits={f"{driver}/board": 1}))
    taken = namespace.env("limit")["BOARD"]
    # The scheduler loses the race if it has not seen the device leave the slice, so that view is put back.
    boards.agent.kill()
    stale = [device for device in both["spec"]["devices"] if device["name"] == taken]
    spec = {**both["spec"], "devices": stale}
    cluster.api.apply({"kind": "ResourceSlice", "metadata": {"name": both["metadata"]["name"]}, "spec": spec})
    namespace.apply(harness.claim("board", driver), harness.pod("user", claims=["board"]))
    namespace.wait_for("the taken device", lambda: [each["device"] for each in namespace.allocated("board")] == [taken])
    boards.agent.start()

    namespace.wait_phase("user", "Running")
    assert {namespace.env("user")["BOARD"], taken} == {"b0", "b1"}
    assert any("held by" in event for event in namespace.events("user"))
    assert boards.hooks() == ["prepare", "ready"] * 2


def test_rights_and_policies_of_the_manifests_let_the_agent_answer(cluster, namespace, driver, serve, tmp_path):
    install = harness.Install(cluster, namespace.name)
    printed = cluster.node.run(*install.manifests_command("--config", serve.config))
    for each in yaml.safe_load_all(printed):
        if each["kind"].startswith(("ServiceAccount", "ClusterRole", "ValidatingAdmissionPolicy")):
            namespace.apply(each)
    namespace.run(harness.pod("agent", serviceAccountName=install.name, nodeName=cluster.node.name))
    token = install.kubectl("create", "token", install.name, "--bound-object-kind=Pod", "--bound-object-name=agent")
    kubeconfig = json.loads(cluster.node.run("kubectl", "config", "view", "--flatten", "--minify", "-o", "json"))
    kubeconfig["users"][0]["user"] = {"token": token.strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    serve(cluster.node, "--kubeconfig", tmp_path / "kubeconfig")

    namespace.apply(harness.claim("board", driver))
    namespace.run(harness.pod("user", claims=["board"]))
    assert "Prepared" in conditions(namespace, "board")


@pytest.mark.timeout(480, func_only=True)
def test_daemonset_from_the_manifests_prepares_before_binding(cluster, namespace, driver, serve, install):
    boards = Boards(cluster.node, driver)
    (boards.folder / "flashing").touch()
    install.apply_manifests("--config", serve.config)
    agents = install.wait_rolled_out()
    here = {"kubernetes.io/hostname": cluster.node.name}
    namespace.apply(harness.claim("board", driver), harness.pod("user", claims=["board"], nodeSelector=here))
    namespace.wait_for("the prepare", boards.hooks)
    # An agent that lacked a right would leave the prepare to the kubelet, which acts only on a bound pod.
    assert not namespace.get("Pod", "user")["spec"].get("nodeName")

    (boards.folder / "flashing").unlink()
    namespace.wait_phase("user", "Running")
    assert namespace.env("user")["BOARD"] == namespace.allocated("board")[0]["device"]
    namespace.wait_for("the report", lambda: conditions(namespace, "board") == {"Prepared", "Ready"})
    namespace.delete("user")
    assert boards.hooks() == ["prepare", "ready", "release"]
    assert not any(word in install.log(agent) for agent in agents for word in ("Traceback", "answered 403"))


def test_claim_with_parameters_moves_on_and_then_withholds_nothing(cluster, namespace, driver, config, tmp_path):
    is_first = 'self.file("journal").read_text().count("prepare") == 1'
    source = SOURCE.replace("devlet.Driver)", "devlet.Driver[dict[str, str]])")
    (tmp_path / "boards.py").write_text(source.replace('self.file("broken").exists()', is_first))
    boards = Boards(cluster.node, driver)
    cluster.start_agent("--config", config({"type": "boards.py:Boards", "name": driver}))
    claim = harness.claim("board", driver, parameters={"bitstream": "fft"})
    namespace.apply(claim, harness.pod("user", claims=["board"]))

    namespace.wait_phase("user", "Running")
    first, second = (id for hook, id, _ in boards.journal() if hook == "prepare")
    assert first != second
    assert [len(each["spec"]["devices"]) for each in cluster.slices(driver)] == [2]
