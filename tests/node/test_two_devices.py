"""What a real runtime makes of two devices for one container path, of a lost node, and of a file that is no node."""

import pytest

from dev import harness
from tests.node.test_host_driver import FULL, ZERO, make_node, published, selector

MINORS = "stat -c %n=%T /dev/video*"


@pytest.fixture
def folder(node):
    node.path("/dev/cameras").mkdir()
    yield node.path("/dev/cameras")
    node.run("rm", "-r", "/dev/cameras")


@pytest.mark.slow
def test_container_has_both_of_two_devices_or_says_why_not(cluster, node, namespace, driver, config, folder):
    for name, number in {"a0": ZERO, "a1": FULL, "b": FULL, "own": ZERO, "extra": ZERO}.items():
        make_node(folder / name, number)
    (folder / "a2").write_text("no device")
    rule = {"containerPath": "/dev/video0", "shares": 8}
    resources = {
        "camera": {"path": "/dev/cameras/a?", **rule},
        "other": {"path": "/dev/cameras/b", **rule},
        "zero": {"path": "/dev/cameras/a0", **rule},
        "pair": {"group": ["/dev/cameras/own", {"path": "/dev/cameras/extra", "optional": True}]},
    }
    cluster.start_agent("--config", config({"type": "host", "name": driver, "resources": resources}))
    cluster.wait_allocatable(f"{driver}/camera", 16)
    cluster.wait_allocatable(f"{driver}/pair", 1)
    namespace.wait_for("the slices", lambda: published(cluster, driver))

    def by_path(name):
        return f"{selector(driver, 'camera')} && device.attributes['{driver}'].path == '/dev/cameras/{name}'"

    namespace.apply(*(harness.claim(name, driver, cel=by_path(name)) for name in ("a0", "a1")))
    apart = harness.pod("apart", claims=["a0", "a1"])
    [main] = apart["spec"]["containers"]
    apart["spec"]["containers"] = [
        {**main, "name": name, "resources": {"claims": [{"name": name}]}} for name in ("a0", "a1")
    ]
    namespace.apply(
        harness.pod("two-claims", claims=["a0", "a1"]),
        harness.pod("two-resources", limits={f"{driver}/zero": 1, f"{driver}/other": 1}),
    )
    namespace.run(
        apart,
        harness.pod("two", limits={f"{driver}/camera": 2}),
        harness.pod("pair", limits={f"{driver}/pair": 1}, restartPolicy="Always"),
    )
    assert namespace.exec("two", MINORS).split() == ["/dev/video0=5", "/dev/video1=7"]
    for name, minor in (("a0", 5), ("a1", 7)):
        seen = node.run("kubectl", "-n", namespace.name, "exec", "apart", "-c", name, "--", "sh", "-c", MINORS)
        assert seen.split() == [f"/dev/video0={minor}"]
    assert "two requests that each set the path /dev/video0" in namespace.wait_event("two-claims", "Failed")
    assert "both need the path /dev/video0" in namespace.wait_event("two-resources", "Failed")

    (folder / "extra").unlink()
    namespace.restart_containers("pair")
    assert "No such device or address" in namespace.exec("pair", "(echo lost >/dev/cameras/extra) 2>&1 || true")
    assert namespace.exec("pair", "od -An -N1 -tx1 /dev/cameras/own") == "00"
