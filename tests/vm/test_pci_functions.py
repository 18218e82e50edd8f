"""The virtual functions of an emulated SR-IOV card, as network interfaces and through VFIO."""

import pytest
import yaml

from dev import harness
from dev.soak.network.rig import cni_path
from tests.vm.installed import APIS, HOST, output_of, pod_with

NETWORK = "net.example.com"
GROUP_STATUS = """
import fcntl, os, struct
[group] = set(os.listdir("/dev/vfio")) - {"vfio"}
os.open("/dev/vfio/vfio", os.O_RDWR)
status = fcntl.ioctl(os.open(f"/dev/vfio/{group}", os.O_RDWR), 0x3B67, struct.pack("II", 8, 0))  # GROUP_GET_STATUS
print(group, "viable" if struct.unpack("II", status)[1] & 1 else "not viable")
"""


def test_pod_opens_the_group_of_a_function_on_vfio_pci_and_it_is_viable(cluster, guest, namespace, virtual_functions):
    address = min(virtual_functions)
    group = guest.shell(f"""
        cd /sys/bus/pci/devices/{address}
        echo vfio-pci >driver_override; echo {address} >driver/unbind; echo {address} >/sys/bus/pci/drivers_probe
        basename $(readlink iommu_group)""")

    for api in APIS:
        cluster.wait_allocatable(f"{HOST}/vfio", 1)
        assert output_of(namespace, pod_with(namespace, api, HOST, "vfio", python=GROUP_STATUS)) == [f"{group} viable"]


@pytest.fixture
def network_agent(cluster, namespace, virtual_functions, tmp_path):
    """An installation of its own, as the manual advises for this privileged driver."""
    functions = {"functionsOf": ["enp1s0"], "ipam": {"type": "host-local", "subnet": "192.0.2.0/24"}}
    entry = {"type": "network", "name": NETWORK, "cniPath": [cni_path(cluster.node)], "interfaces": {"vf": functions}}
    (tmp_path / "devlet.yaml").write_text(yaml.safe_dump({"drivers": [entry]}))
    install = harness.Install(cluster, "network")
    install.apply_manifests("--config", tmp_path / "devlet.yaml")
    try:
        install.wait_ready()
        yield
        namespace.delete(*namespace.pods())
    finally:
        print(install.describe())  # shown if the test failed
    cluster.api.delete("DaemonSet", install.name, install.name)
    namespace.wait_for("the network agent to end", lambda: not install.pods())


def test_function_moves_into_a_pod_passes_a_packet_and_comes_back_under_its_old_name(
    cluster, guest, namespace, virtual_functions, network_agent
):
    address, name = min(virtual_functions.items())
    guest.run("ip", "address", "add", "192.0.2.254/24", "dev", "enp1s0")
    namespace.apply(harness.claim("vf", f"vf.{NETWORK}", cel=f"device.attributes['{NETWORK}'].name == '{name}'"))
    script = f"""
        basename $(readlink /sys/class/net/net1/device)
        until ping -c 1 -W 1 -I net1 192.0.2.254 >/dev/null; do :; done; echo answered
        {harness.objects.IDLE}"""

    def interfaces_on_node():
        return guest.shell(f"ls /sys/bus/pci/devices/{address}/net").split()

    def use(pod):
        namespace.run(harness.pod(pod, claims=["vf"], script=script))
        namespace.wait_for("an answer from the card", lambda: "answered" in namespace.logs(pod))
        assert (namespace.logs(pod).split(), interfaces_on_node()) == ([address, "answered"], [])

    def settings():
        return guest.shell(f"cd /sys/class/net/{name}; cat address mtu; echo promisc $(($(cat flags) & 256))")

    before = settings()
    use("ends-in-order")
    namespace.delete("ends-in-order")
    assert interfaces_on_node() == [name]

    # When the namespace ends first, the kernel returns the function as net1, and udev gives it its old name as an
    # alternative name. The kernel refuses a rename to such a name.
    use("loses-its-namespace")
    guest.shell("""
        pod=$(ip -o netns | cut -d' ' -f1 | while read -r ns; do
            if ip -n $ns link show net1 >/dev/null 2>&1; then echo $ns; fi; done)
        ip -n $pod link set net1 address 02:00:00:00:00:99 mtu 1280 promisc on
        ip netns exec $pod ip link set net1 netns 1
        udevadm settle""")
    namespace.delete("loses-its-namespace")
    assert interfaces_on_node() == [name]
    assert settings() == before
