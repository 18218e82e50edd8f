import re
import subprocess
from functools import partial
from pathlib import Path

import pytest

from dev import harness

DRIVER = """
import devlet

class Marks(devlet.Driver):
    name = "{name}"
    apis = ["dra"]

    def discover(self):
        yield devlet.Device("mark", "mark", shares=4)

    def attach(self, allocation, sandbox):
        if self.host.path("/run/{name}-hold").exists():
            raise devlet.NotYet("the cable is out")
        self.host.run(["nsenter", f"--net={{sandbox.netns}}", "ip", "link", "add", "mark0", "type", "bridge"])
        print(f"attach {{sandbox.pod_name}} {{sandbox.netns}}\\n", end="", flush=True)

    def detach(self, allocation, sandbox):
        if sandbox.netns:
            self.host.run(["nsenter", f"--net={{sandbox.netns}}", "ip", "link", "show", "mark0"])
        had = "with" if sandbox.netns else "without"
        print(f"detach {{sandbox.pod_name}} {{had}} its namespace\\n", end="", flush=True)
"""
LOOK = "test -e /sys/class/net/mark0 && echo present || echo absent; " + harness.objects.IDLE


@pytest.mark.gates  # for its containerd
def test_no_container_that_lists_a_claim_starts_before_its_attach(node, namespace, driver, start_marks):
    agent = start_marks()
    node.path(f"/run/{driver}-hold").touch()
    namespace.apply(harness.claim("shared", driver), harness.claim("unused", driver), harness.claim("unlisted", driver))

    namespace.apply(harness.pod("first", claims=["shared"], script=LOOK))
    namespace.apply(harness.pod("on-host", claims=["unused"], hostNetwork=True))
    unlisted = harness.pod("unlisted", claims=["unlisted"])
    unlisted["spec"]["containers"][0]["resources"] = {}
    namespace.apply(unlisted)
    assert "container main does not list" in namespace.wait_event("unlisted", "FailedPrepareDynamicResources")
    assert "is not attached yet: the cable is out" in namespace.wait_event("first", "Failed")
    assert "remove its hostNetwork" in namespace.wait_event("on-host", "FailedPrepareDynamicResources")
    namespace.run(harness.pod("unrelated"))
    node.path(f"/run/{driver}-hold").unlink()
    namespace.wait_phase("first", "Running")
    assert namespace.wait_for("its output", lambda: namespace.logs("first")) == "present\n"

    # The kubelet does not prepare a shared claim again, and no admission policy is installed. Only the hook is left.
    agent.kill()
    listing, slipping = (harness.pod(name, claims=["shared"], script=LOOK) for name in ("listing", "slipping"))
    slipping["spec"]["containers"][0]["resources"] = {}
    # An init container that lists the claim holds the containers that do not.
    listing["spec"]["initContainers"] = [{**listing["spec"]["containers"][0], "name": "init", "command": ["true"]}]
    listing["spec"]["containers"][0]["resources"] = {}
    namespace.apply(listing)
    namespace.wait_event("listing", "Created")
    namespace.run(slipping)
    assert namespace.wait_for("its output", lambda: namespace.logs("slipping")) == "absent\n"
    assert namespace.get("Pod", "listing")["status"]["phase"] == "Pending"
    namespace.delete("first")
    agent.start()

    namespace.wait_phase("listing", "Running")
    assert namespace.wait_for("its output", lambda: namespace.logs("listing")) == "present\n"
    assert "started before claim" in namespace.wait_event("slipping", "AttachedLate")
    namespace.wait_for("the late attach", lambda: "mark0" in namespace.exec("slipping", "ls /sys/class/net"))
    namespace.delete("listing", "slipping")
    assert sorted(line for line in agent.log.splitlines() if line.startswith("detach")) == [
        "detach first without its namespace",
        "detach listing with its namespace",
        "detach slipping with its namespace",
    ]
    assert list(node.path(f"/var/lib/kubelet/plugins/{driver}/attached").iterdir()) == []


@pytest.fixture
def start_marks(cluster, driver, tmp_path):
    (tmp_path / "marks.py").write_text(DRIVER.format(name=driver))
    return lambda *options: cluster.start_agent(f"{tmp_path}/marks.py:Marks", *options)


@pytest.mark.slow
@pytest.mark.gates  # for its containerd
def test_returning_agent_attaches_more_waiting_pods_than_nri_can_list_in_time(node, namespace, driver, start_marks):
    agent = start_marks()
    namespace.apply(harness.claim("shared", driver))
    namespace.run(harness.pod("first", claims=["shared"]))
    agent.kill()
    names = [f"held-{number}" for number in range(30)]
    namespace.apply(*(harness.pod(name, claims=["shared"], script=LOOK) for name in names))
    notes = node.path(f"/var/lib/kubelet/plugins/{driver}/waiting")
    namespace.wait_for("every container to wait", lambda: len(list(notes.iterdir())) == len(names))

    agent.start()

    for name in names:
        namespace.wait_phase(name, "Running")
        assert namespace.wait_for("its output", partial(namespace.logs, name)) == "present\n"
    namespace.delete("first", *names)
    assert list(notes.iterdir()) == []


@pytest.mark.slow
def test_host_without_a_shell_gets_no_hook_and_nri_holds_the_container(node, namespace, driver, start_marks, cdi_files):
    start_marks("--no-host-shell")
    node.path(f"/run/{driver}-hold").touch()
    namespace.apply(harness.claim("mark", driver), harness.pod("user", claims=["mark"], script=LOOK))
    assert "is not attached yet" in namespace.wait_event("user", "Failed")
    [spec] = cdi_files("mark")
    assert "hooks" not in spec.read_text()

    node.path(f"/run/{driver}-hold").unlink()
    namespace.wait_phase("user", "Running")
    assert namespace.wait_for("its output", lambda: namespace.logs("user")) == "present\n"


@pytest.mark.slow
def test_detach_can_enter_a_namespace_whose_path_went_first_as_on_crio(node, namespace, driver, start_marks):
    agent = start_marks()
    for name in ("before-restart", "after-restart"):
        namespace.apply(harness.claim(name, driver))
    namespace.run(harness.pod("before-restart", claims=["before-restart"]))
    agent.terminate()
    agent.start()
    namespace.run(harness.pod("after-restart", claims=["after-restart"]))

    for netns in re.findall(r"^attach \S+ (\S+)$", agent.log, re.MULTILINE):
        node.run("sh", "-ec", 'umount --lazy "$0"; rm "$0"', netns)
    namespace.delete("before-restart", "after-restart")

    assert len(re.findall("^detach .* with its namespace$", agent.log, re.MULTILINE)) == 2
    # An open namespace is on the same file system as any other. find goes on past a descriptor that has just closed.
    devices = subprocess.run(
        ["find", "-L", f"/proc/{agent.pid}/fd", "-maxdepth", "1", "-printf", "%D "], capture_output=True
    )
    assert Path("/proc/self/ns/net").stat().st_dev not in set(map(int, devices.stdout.split()))
