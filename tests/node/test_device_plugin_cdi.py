"""--device-plugin-cdi is for CRI-O, which these tests lack. containerd applies CDI files with the same library."""

import os
import stat

import pytest

from dev import harness

NULL, ZERO, FULL = (os.makedev(1, minor) for minor in (3, 5, 7))


@pytest.mark.slow
def test_container_gets_its_node_through_cdi_and_follows_it_after_a_move(cluster, node, namespace, driver, config):
    # The container's path exists on the host as another device. That is the case which CRI-O refuses.
    link, inside = f"/dev/{driver}-link", f"/dev/{driver}-null"
    for name, number in [("null", NULL), ("zero", ZERO), ("full", FULL)]:
        os.mknod(node.path(f"/dev/{driver}-{name}"), stat.S_IFCHR | 0o666, number)
    node.path(link).symlink_to(f"{driver}-full")
    resources = {"stick": {"path": link, "containerPath": inside, "shares": 2}}
    path = config({"type": "host", "name": driver, "api": "device-plugin", "resources": resources})
    agent = cluster.start_agent("--config", path, "--device-plugin-cdi")
    cluster.wait_allocatable(f"{driver}/stick", 2)
    pods = {
        name: harness.pod(name, limits={f"{driver}/stick": 1}, restartPolicy="Always") for name in ("plain", "root")
    }
    pods["root"]["spec"]["containers"][0]["securityContext"] = {"privileged": True}
    namespace.run(*pods.values())

    def minors():
        return [namespace.exec(pod, f"head -c1 {inside} >/dev/null; stat -c %T {inside}") for pod in pods]

    def specs():
        return list(node.path("/var/run/cdi").glob(f"*{driver}*"))

    assert (minors(), len(specs())) == (["7", "7"], 2)

    # The next agent has neither the option nor the files, as after a reboot, and the device has another node.
    agent.terminate()
    for spec in specs():
        spec.unlink()
    node.path(link).unlink()
    node.path(link).symlink_to(f"{driver}-zero")
    cluster.start_agent("--config", path)
    namespace.restart_containers(*pods)
    assert minors() == ["5", "5"]

    namespace.delete(*pods)
    namespace.wait_for("the CDI files to go", lambda: not specs())
