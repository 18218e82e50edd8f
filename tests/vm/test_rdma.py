"""RDMA over soft RoCE, which is the only kind that the guest has.

Linux 6.12 deletes a soft RoCE device when its interface changes namespace, and refuses to move the device itself. So no
test here gives RDMA to a pod with one of the node's own interfaces.
"""

import json
import sys
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.soak.network.rig import cni_path
from tests.vm.installed import pod_with

NETWORK = "roce.example.com"
SHARED = "rdma.example.com"
DEVLET = Path(sys.executable).with_name("devlet")
# The modules that use ib_core depend on each other, and differ between kernels.
UNLOAD = """
for name in $(ls /sys/class/infiniband 2>/dev/null); do rdma link delete $name; done
udevadm settle
for round in 1 2 3 4 5; do rmmod $(ls /sys/module/ib_core/holders 2>/dev/null) ib_core 2>/dev/null || true; done
if test -d /sys/module/ib_core; then lsmod; exit 1; fi"""


@pytest.fixture
def soft_roce(guest):
    """Makes a device on enp1s0. While pods exist, the kernel takes another mode only when ib_core is loaded."""

    def add(name, *, exclusive=False):
        guest.shell(f"""
            {UNLOAD}
            modprobe ib_core netns_mode={int(not exclusive)}; modprobe -a rdma_rxe rdma_ucm ib_umad
            ip link set enp1s0 up; ip address replace 192.0.2.254/24 dev enp1s0
            rdma link add {name} type rxe netdev enp1s0; udevadm settle""")
        guest.wait_until("grep -q 1 /sys/class/net/enp1s0/carrier")

    yield add
    guest.shell(f"ip address flush enp1s0; {UNLOAD}")


def roce_config(**settings):
    def network(name, rdma):
        ipam = {"type": "host-local", "subnet": "192.0.2.0/25"}
        config = {"cniVersion": "1.0.0", "name": "roce", "type": "macvlan", "master": "enp1s0", "ipam": ipam}
        return name, {"config": config, **({"rdma": rdma} if rdma else {})}

    networks = dict([network("roce", "verbs"), network("fabric", "management"), network("plain", None)])
    hca = {"shares": 10, "selectors": {"ifNames": ["enp1s0"]}}
    entries = [
        {"type": "network", "name": NETWORK, "networks": networks, **settings},
        {"type": "host", "preset": "shared-rdma", "name": SHARED, "domain": SHARED, "resources": {"hca": hca}},
    ]
    return yaml.safe_dump({"drivers": entries})


def offered(guest):
    """By resource, the names of the nodes that a container gets, or else the fault."""
    printed = guest.shell(
        f"echo '{roce_config()}' >/run/roce.yaml; {DEVLET} devices --config /run/roce.yaml --output json"
    )
    return {
        each["resource"]: each["fault"] or [Path(node["hostPath"]).name for node in each["deviceNodes"]]
        for each in json.loads(printed)["drivers"][0]["devices"]
    }


@pytest.mark.slow
def test_network_has_the_nodes_that_the_operator_asked_for(guest, soft_roce):
    soft_roce("rxe0")
    assert offered(guest) == {"roce": ["uverbs0", "rdma_cm"], "fabric": ["uverbs0", "umad0", "rdma_cm"], "plain": []}

    found = {each["resource"]: each for each in json.loads(guest.run(DEVLET, "devices", "--output", "json"))["found"]}
    assert found["rdma-rxe0"]["nodes"] == ["/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]
    assert found["vf-enp1s0"]["config"] == {"functionsOf": ["enp1s0"]}


@pytest.mark.slow
def test_in_exclusive_mode_no_network_shares_the_device_and_it_moves_if_the_kernel_can(guest, soft_roce):
    soft_roce("gone", exclusive=True)
    kernel_can_move = guest.shell("""
        modprobe dummy numdummies=0; ip link add spare type dummy; rdma link add moving type rxe netdev spare
        ip netns add trial; ip netns attach home 1
        if rdma dev set gone netns trial; then echo yes; ip netns exec trial rdma dev set gone netns home; fi
        ip netns delete trial; ip netns delete home; rdma link delete gone""")
    devices = offered(guest)
    assert "exclusive" in devices["roce"] and devices["plain"] == []

    try:
        seen = json.loads(guest.run(sys.executable, Path(__file__).with_name("moving_rdma.py")))
    finally:
        guest.shell("for name in $(ls /sys/class/infiniband); do rdma link delete $name; done; ip link delete spare")
    assert seen.pop("would renumber")
    on_node, in_pod = [["moving"], []], [[], ["moving"]]
    if not kernel_can_move:
        assert seen == {"before": [on_node, ["uverbs1", "rdma_cm"]], "refused": ["Rejected", None, on_node]}
        return
    assert seen == {
        "before": [on_node, ["uverbs0", "rdma_cm"]],
        "in": [False, "NotYet", in_pod],
        "nodes": ["uverbs0", "rdma_cm"],
        "opens": True,
        "out": [None, on_node],
        "namespace ended": [None, on_node],
    }


@pytest.fixture
def roce_agent(cluster, namespace, soft_roce, tmp_path):
    soft_roce("rxe0")
    (tmp_path / "devlet.yaml").write_text(roce_config(cniPath=[cni_path(cluster.node)]))
    install = harness.Install(cluster, "roce")
    install.apply_manifests("--config", tmp_path / "devlet.yaml")
    try:
        install.wait_ready()
        yield
        namespace.delete(*namespace.pods())
    finally:
        print(install.describe())  # shown if the test failed
    cluster.api.delete("DaemonSet", install.name, install.name)
    namespace.wait_for("the network agent to end", lambda: not install.pods())


def test_pods_run_a_verbs_ping_pong_on_a_network_and_on_a_shared_card(cluster, namespace, roce_agent):
    """Linux 6.12 routes soft RoCE in the node's namespace, so the pods use GID 1, which is the node's address."""
    ping_pong = "/verbs/run ibv_rc_pingpong -d rxe0 -g 1 -n 5 -s 64"

    def start(name, api, driver, resource, server=None):
        script = f"until {ping_pong} {server}; do sleep 1; done" if server else ping_pong
        script = f"echo $(ls /dev/infiniband); {script}; {harness.objects.IDLE}"
        pod = pod_with(namespace, api, driver, resource, name=name, script=script)
        pod["spec"]["volumes"] = [{"name": "verbs", "hostPath": {"path": "/labvm/verbs"}}]
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "verbs", "mountPath": "/verbs", "readOnly": True}]
        namespace.apply(pod)

    def address_on_network():
        devices = namespace.get("ResourceClaim", "server-roce").get("status", {}).get("devices")
        return devices and devices[0]["networkData"]["ips"][0].partition("/")[0]

    cluster.wait_allocatable(f"{SHARED}/hca", 10)
    start("server", "claim", NETWORK, "roce")
    start("limit", "limit", SHARED, "hca")
    start("client", "claim", NETWORK, "fabric", namespace.wait_for("the server's address", address_on_network))
    address = namespace.wait_for("the pod's address", lambda: namespace.get("Pod", "limit")["status"].get("podIP"))
    start("claim", "claim", SHARED, "hca", address)

    nodes = dict.fromkeys(("server", "limit", "claim"), "rdma_cm uverbs0") | {"client": "rdma_cm umad0 uverbs0"}
    namespace.wait_for("the pods", lambda: all(namespace.get("Pod", n)["status"]["phase"] == "Running" for n in nodes))
    namespace.wait_for("every end", lambda: all("5 iters in" in namespace.logs(name) for name in nodes))
    assert {name: namespace.logs(name).splitlines()[0] for name in nodes} == nodes
