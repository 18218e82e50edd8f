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

    def detach(self, allocation, sandbox):
        print("detach", sandbox.pod_name, "with" if sandbox.netns else "without", "its namespace", flush=True)
"""
LOOK = "test -e /sys/class/net/mark0 && echo present || echo absent; " + harness.objects.IDLE


@pytest.mark.gates  # for its containerd
def test_no_container_that_lists_a_claim_starts_before_its_attach(cluster, node, namespace, driver, tmp_path):
    (tmp_path / "marks.py").write_text(DRIVER.format(name=driver))
    agent = cluster.start_agent(f"{tmp_path}/marks.py:Marks")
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
