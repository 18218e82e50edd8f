from dev import harness

DRIVER = """
import devlet

class Links(devlet.Driver):
    watch_subsystems = ["net"]
    rescan_seconds = 3600

    def discover(self):
        return [devlet.Device(path.name, "link") for path in self.host.path("/sys/class/net").glob("plugged*")]
"""


def test_kernels_event_alone_runs_discover(cluster, node, driver, config, tmp_path):
    (tmp_path / "links.py").write_text(DRIVER)
    cluster.start_agent("--config", config({"type": "links.py:Links", "name": driver}))

    def published():
        return {device["name"] for slice in cluster.slices(driver) for device in slice["spec"]["devices"] or ()}

    node.run("ip", "link", "add", "plugged0", "type", "veth", "peer", "name", "plugged1")
    try:
        harness.wait_for("both ends to be published", lambda: published() == {"plugged0", "plugged1"})
    finally:
        node.run("ip", "link", "delete", "plugged0")
    harness.wait_for("both ends to be withdrawn", lambda: not published())
