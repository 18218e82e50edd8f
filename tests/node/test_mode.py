"""`mode` opens a `root:dialout 0660` node to a pod that is not root, and to nobody on the host."""

import stat

import pytest

from dev import harness
from tests.node.test_host_driver import DIALOUT, FULL, NULL, make_node, selector


@pytest.mark.parametrize("options", [[], pytest.param(["--device-plugin-cdi"], marks=pytest.mark.slow)])
def test_pods_open_a_node_and_a_folder_also_after_a_replug(cluster, node, namespace, driver, config, options):
    top = node.path(f"/dev/{driver}")
    (top / "folder/deep").mkdir(parents=True)
    for name in ("one", "folder/a", "folder/deep/b"):
        make_node(top / name)
    members = [
        {"path": f"/dev/{driver}/one", "containerPath": "/dev/in/one"},
        {"path": f"/dev/{driver}/folder", "containerPath": "/dev/in/folder", "mode": "0646"},
    ]
    resources = {"stick": {"group": members, "mode": "0666", "shares": 2}}
    cluster.start_agent("--config", config({"type": "host", "name": driver, "resources": resources}), *options)
    cluster.wait_allocatable(f"{driver}/stick", 2)
    namespace.apply(harness.claim("stick", driver, cel=selector(driver, "stick")))
    spec = {"securityContext": {"runAsUser": 1000, "runAsGroup": 1000}, "restartPolicy": "Always"}
    namespace.run(
        harness.pod("limit", limits={f"{driver}/stick": 1}, **spec), harness.pod("claim", claims=["stick"], **spec)
    )
    pods = ["limit", "claim"]

    def opened():
        script = "cd /dev/in; for each in $(find . -type c | sort); do : <>$each; stat -c '%n %a %T' $each; done"
        return [namespace.exec(pod, script).splitlines() for pod in pods]

    assert opened() == [["./folder/a 646 5", "./folder/deep/b 646 5", "./one 666 5"]] * 2
    on_host = [each.stat() for each in top.rglob("*") if each.is_char_device()]
    assert [(stat.S_IMODE(each.st_mode), each.st_gid) for each in on_host] == [(0o660, DIALOUT)] * 3
    find_copies = ["find", f"/var/lib/kubelet/plugins/{driver}", "-type", "c"]
    copies = node.run(*find_copies).split()
    assert len(copies) == 3
    for copy in copies:
        as_user = ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", "head", "-c0", copy]
        assert "Permission denied" in node.run("sh", "-c", '"$@" 2>&1 || true', "sh", *as_user)

    for name in ("one", "folder/a"):
        (top / name).unlink()
    make_node(top / "one", FULL)
    make_node(top / "folder/c", NULL)
    specs = node.path("/var/run/cdi")
    namespace.wait_for("the agent to see it", lambda: any("folder/c" in f.read_text() for f in specs.glob("*.json")))
    namespace.restart_containers(*pods)
    assert opened() == [["./folder/c 646 3", "./folder/deep/b 646 5", "./one 666 7"]] * 2

    namespace.delete(*pods)
    namespace.wait_for("the copies to go", lambda: not node.run("sh", "-c", '"$@" || true', "sh", *find_copies))
