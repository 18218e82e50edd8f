"""The configs of the SR-IOV plugin and the shared RDMA plugin, installed from their ConfigMaps."""

import json
import sys

import pytest
import yaml

from dev import harness

KERNEL, DPDK, SHARED = "intel.com/sriov_net_A", "example.com/dpdk", "rdma/hca_shared"
CONFIGS = {
    "sriov": {
        "resourceList": [
            {"resourceName": "sriov_net_A", "selectors": {"pfNames": ["enp1s0#0"], "linkTypes": ["ether"]}},
            {"resourceName": "dpdk", "resourcePrefix": "example.com", "selectors": {"vendors": ["8086"]}},
        ]
    },
    "rdma": {"configList": [{"resourceName": "hca_shared", "rdmaHcaMax": 2, "devices": ["enp1s0"]}]},
}
INFO_FOLDER = "/var/run/k8s.cni.cncf.io/devinfo/dp"
# Multus makes this call.
POD_RESOURCES = """
import asyncio, json, pathlib
from devlet.kubelet import client, methods
async def main():
    with client.Client(pathlib.Path("/var/lib/kubelet/pod-resources/kubelet.sock")) as kubelet:
        pods = (await kubelet.call(methods.LIST_PODS, methods.LIST_PODS.request(), 60)).pod_resources
    print(json.dumps({d.resource_name: list(d.device_ids) for p in pods for c in p.containers for d in c.devices}))
asyncio.run(main())
"""
OPEN_NODES = 'for node in /dev/vfio/* /dev/infiniband/*; do (: <>"$node") && echo "$node"; done'


@pytest.fixture
def card(guest, virtual_functions):
    """The first function has the default route, the second is on vfio-pci, and the card has soft RoCE."""
    (kernel, interface), (dpdk, _) = sorted(virtual_functions.items())
    group = guest.shell(f"""
        ip link set {interface} up; ip route add default dev {interface} metric 9999
        modprobe -a rdma_rxe rdma_ucm ib_umad; rdma link add rxe0 type rxe netdev enp1s0
        cd /sys/bus/pci/devices/{dpdk}
        echo vfio-pci >driver_override; echo {dpdk} >driver/unbind; echo {dpdk} >/sys/bus/pci/drivers_probe
        basename $(readlink iommu_group)""")
    yield kernel, interface, dpdk, f"/dev/vfio/{group}"
    guest.shell(f"""
        rm -f {INFO_FOLDER}/*; rdma link delete rxe0; udevadm settle
        modprobe -ra rdma_rxe rdma_ucm rdma_cm ib_umad ib_cm iw_cm ib_uverbs ib_core""")


@pytest.fixture
def namespace(cluster, card, tmp_path):
    data = {name: json.dumps(config) for name, config in CONFIGS.items()}
    maps = [{"apiVersion": "v1", "kind": "ConfigMap", "data": {"config.json": text}} for text in data.values()]
    (tmp_path / "maps.yaml").write_text(yaml.safe_dump_all(maps))
    install, namespace = harness.Install(cluster, "sriov"), harness.Namespace(cluster, "test-sriov")
    install.apply_manifests("--config", tmp_path / "maps.yaml", "--api", "both")
    try:
        install.wait_ready()
        yield namespace
        namespace.delete(*namespace.pods())
    finally:
        print(install.describe())  # shown if the test failed
        install.remove()


def test_pods_get_the_plugins_ids_variables_files_and_nodes(cluster, guest, card, namespace):
    kernel, interface, dpdk, group = card
    # The second resource selects the uplink and the card itself too, and must have neither.
    for resource, count in ((DPDK, 1), (SHARED, 2)):
        cluster.wait_allocatable(resource, count)
    assert cluster.allocatable(KERNEL) == 0
    guest.shell(f"ip route del default dev {interface} metric 9999")
    cluster.wait_allocatable(KERNEL, 1)

    def check(pod):
        env = namespace.env(pod)
        vfio = {"vfio": {"mount": "/dev/vfio/vfio", "dev-mount": group}}
        for resource, variable, address, more in (
            (KERNEL, "PCIDEVICE_INTEL_COM_SRIOV_NET_A", kernel, {}),
            (DPDK, "PCIDEVICE_EXAMPLE_COM_DPDK", dpdk, vfio),
        ):
            assert env[variable] == address
            assert json.loads(env[f"{variable}_INFO"]) == {address: {"generic": {"deviceID": address}, **more}}
            file = f"{INFO_FOLDER}/{resource.replace('/', '-')}-{address}-device.json"
            mode, text = guest.shell(f"stat -c %a {file}; cat {file}").splitlines()
            assert mode == "444"
            assert json.loads(text) == {"type": "pci", "version": "1.1.0", "pci": {"pci-address": address}}
        rdma = (f"/dev/infiniband/{name}" for name in ("uverbs0", "umad0", "rdma_cm"))
        assert set(namespace.exec(pod, OPEN_NODES).split()) == {group, "/dev/vfio/vfio", *rdma}

    namespace.run(harness.pod("limit", limits={KERNEL: 1, DPDK: 1, SHARED: 1}))
    check("limit")
    ids = json.loads(guest.run(sys.executable, "-c", POD_RESOURCES, timeout=180))
    assert ids in [{KERNEL: [kernel], DPDK: [dpdk], SHARED: [share]} for share in "01"]

    # The interface is away, as after sriov-cni's ADD, while one pod ends and the next one gets its function.
    guest.shell(f"ip netns add away; ip link set {interface} netns away")
    try:
        namespace.delete("limit")
        guest.shell(f"rm {INFO_FOLDER}/*")
        classes = [each["metadata"]["name"] for each in cluster.api.find("DeviceClass")]
        [kernel_class] = (name for name in classes if name.endswith(".sriov.intel.com"))
        namespace.apply(
            harness.claim("kernel", kernel_class),
            harness.claim("dpdk", "dpdk.sriov.example.com"),
            harness.claim("shared", next(name for name in classes if name.endswith(".shared-rdma.rdma"))),
        )
        namespace.run(harness.pod("claim", claims=["kernel", "dpdk", "shared"]))
        check("claim")
        [device] = cluster.devices("sriov.intel.com").values()
        assert device["attributes"]["k8s.cni.cncf.io/deviceID"] == {"string": kernel}
        assert device["attributes"]["k8s.cni.cncf.io/resourceName"] == {"string": KERNEL}
    finally:
        guest.shell("ip netns del away")
