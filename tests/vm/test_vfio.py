"""The `vfio` driver on a real kernel, with a virtual function of the emulated SR-IOV card."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.soak.network.rig import cni_path
from tests.drivers.vfio.crashes import CASES, PREPARE_STEPS
from tests.vm.installed import APIS, output_of, pod_with

VM, NETWORK = "vm.example.com", "nic.example.com"
TAKEN = ["vfio-pci", "vfio-pci", "8086"]

# Each of these prints what it saw of the function, and when it first and last had it, by the kernel's clock.
THROUGH_VFIO = f"""{Path(__file__).with_name("vfio_user.py").read_text()}
import time
[address] = (value for name, value in os.environ.items() if name.startswith("VFIO_DEVICE_"))
now = lambda: open("/proc/uptime").read().split()[0]
began = now()
print(address, vendor_of(address, lambda: time.sleep(3)), began, now())
"""
AS_A_NIC = """
set -e; read began _ </proc/uptime; cd /sys/class/net/net1/device; sleep 3
echo $(basename $(pwd -P)) $(ls net) $began $(cut -d' ' -f1 /proc/uptime)"""


def on_the_kernel(guest, scenario, address):
    command = [sys.executable, "-m", "tests.vm.vfio_on_the_kernel", scenario, address]
    return json.loads(guest.run("unshare", "--mount", *command, timeout=800).splitlines()[-1])


def test_no_function_that_the_node_needs_is_offered(guest, virtual_functions):
    (free, _), (hidden, name) = virtual_functions.items()
    expected = {
        "0000:00:01.0": "vda",
        "0000:00:03.0": "uplink",
        "0000:01:00.0": "virtual functions",
        "0000:00:07.0": "bridge",
        hidden: "namespace",
        "0000:00:1f.2": "0000:00:1f.3",
    }
    resources = {f"r{n}": {"pci": {"address": each}, "bind": True} for n, each in enumerate([*expected, free])}
    config = json.dumps({"drivers": [{"type": "vfio", "name": VM, "resources": resources}]})
    output = guest.shell(f"""
        modprobe i2c_i801
        echo '{config}' >/run/vfio.yaml; ip netns add away; ip link set {name} netns away
        {sys.executable} -m devlet devices --config /run/vfio.yaml --output json || true
        ip -n away link set {name} netns 1; ip netns delete away; rmmod i2c_i801""")
    [found] = json.loads(output)["drivers"]
    assert [device["id"] for device in found["devices"]] == [free]
    for skipped, (address, cause) in zip(found["skipped"], expected.items(), strict=True):
        assert cause in skipped["reason"].removeprefix(address)


@pytest.mark.slow
def test_release_outlasts_an_unbind_that_hangs(guest, virtual_functions):
    address, name = min(virtual_functions.items())
    seen = on_the_kernel(guest, "hang", address)
    assert [reason and "/dev/vfio/" in reason for reason in seen["reasons"]] == [True, False, False]
    assert (seen["driver while open"], seen["after"]) == ("vfio-pci", ["igbvf", "(null)", name])


@pytest.mark.slow
def test_function_is_back_on_its_driver_after_a_kill_at_each_step(guest, virtual_functions):
    address, name = min(virtual_functions.items())
    back = ["igbvf", "(null)", name]
    assert on_the_kernel(guest, "crashes", address) == {
        f"{api}, {step}": [None if step in PREPARE_STEPS and api != "retried" else TAKEN, back] for api, step in CASES
    }


@pytest.fixture
def pods(cluster, guest, virtual_functions, tmp_path):
    """A namespace, on a node whose own installation offers one function both as a NIC and for VFIO."""
    address, name = min(virtual_functions.items())
    nic = {"names": [name], "ipam": {"type": "host-local", "subnet": "192.0.2.0/24"}}
    rule = {"pci": {"address": address}, "bind": True}
    entries = [
        {"type": f"{Path(__file__).with_name('crashing_vfio.py')}:CrashingVfio", "name": VM, "resources": {"vf": rule}},
        {"type": "network", "name": NETWORK, "cniPath": [cni_path(cluster.node)], "interfaces": {"vf": nic}},
    ]
    (tmp_path / "devlet.yaml").write_text(yaml.safe_dump({"drivers": entries}))
    install, namespace = harness.Install(cluster, "vfio"), harness.Namespace(cluster, "vfio-pods")
    install.apply_manifests("--config", tmp_path / "devlet.yaml")
    try:
        install.wait_ready()
        yield namespace
        namespace.delete(*namespace.pods())
    finally:
        print(install.describe())  # shown if the test failed
    cluster.api.delete("DaemonSet", install.name, install.name)
    namespace.wait_for("the agent to end", lambda: not install.pods())


def test_pods_share_a_function_as_a_nic_and_through_vfio_with_crashes_and_churn(
    cluster, guest, pods, virtual_functions
):
    address, name = min(virtual_functions.items())
    function, numbers = f"/sys/bus/pci/devices/{address}", itertools.count()

    def pod_for(kind):
        pod = f"{kind}-{next(numbers)}"
        if kind == "nic":
            return pod_with(pods, "claim", NETWORK, "vf", name=pod, script=AS_A_NIC)
        return pod_with(pods, kind, VM, "vf", name=pod, python=THROUGH_VFIO)

    def wait_until_back():
        guest.wait_until(f"test -d {function}/net/{name}; grep -q null {function}/driver_override")
        cluster.wait_allocatable(f"{VM}/vf", 1)

    def crash_at_next_unbind():
        guest.shell("touch /dev/crash-after-unbind")

    def wait_for_crash():
        guest.wait_until(f"test ! -e /dev/crash-after-unbind; test ! -e {function}/driver")

    for api in APIS:
        wait_until_back()
        assert output_of(pods, pod_for(api))[0].split()[:2] == [address, "8086"]
        print(api, "has run")

    # Both crashes leave the function with no driver. The claim's pod waits, and then runs.
    wait_until_back()
    crash_at_next_unbind()
    pods.apply(waiting := pod_for("claim"))
    wait_for_crash()
    assert output_of(pods, waiting)[0].split()[:2] == [address, "8086"]
    wait_until_back()
    pods.run(pod_with(pods, "limit", VM, "vf"))
    crash_at_next_unbind()
    pods.delete("limit")
    wait_for_crash()
    wait_until_back()
    print("both crashes are over")

    # A pod of each kind always asks for the function. One with a limit is replaced if it loses the race.
    wanted, asking, turns = {"nic": 2, "claim": 2, "limit": 2}, {"nic": "first"}, []
    pods.apply(pod_with(pods, "claim", NETWORK, "vf", name="first", script=AS_A_NIC))
    pods.wait_for("the NIC to be taken", lambda: pods.get("Pod", "first")["status"]["phase"] != "Pending")

    def all_have_run():
        for kind in (kind for kind, count in wanted.items() if count):
            if kind not in asking:
                pods.apply(pod := pod_for(kind))
                asking[kind] = pod["metadata"]["name"]
            status = pods.get("Pod", asking[kind])["status"]
            if status["phase"] == "Succeeded":
                seen, how, began, ended = pods.logs(asking[kind]).split()
                assert (seen, how) == (address, "net1" if kind == "nic" else "8086")
                turns.append((float(began), float(ended), kind))
                print(turns[-1])
                wanted[kind] -= 1
            elif status["phase"] == "Failed":
                assert (kind, status.get("reason")) == ("limit", "UnexpectedAdmissionError"), pods.describe()
            else:
                continue
            cluster.api.delete("Pod", asking.pop(kind), pods.name)
        return not any(wanted.values())

    pods.wait_for("two turns of each kind of pod", all_have_run, timeout=420)
    assert all(first[1] < second[0] for first, second in itertools.pairwise(sorted(turns))), turns
    wait_until_back()
