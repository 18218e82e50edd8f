"""Alignment by the real scheduler, and what KubeVirt reads in a real pod.

sysfs is generated and is mounted only in the node's namespace. Each NIC is a veth, and each device node is /dev/zero.
"""

import contextlib
import json
import os
import re
import stat
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.harness.fake_gpus import FakeGpus
from devlet.platform.files import ensure_link
from tests.drivers.host.tree import Tree
from tests.drivers.vfio.mediated import add_mdev
from tests.node.test_network import cni_folder

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/gpu-and-nic.yaml"
BUS_ID, ROOT = "resource.kubernetes.io/pciBusID", "resource.kubernetes.io/pcieRoot"


@pytest.fixture
def show(node, tmp_path):
    """Shows the node these folders of the generated /sys, and the generated /dev."""
    with contextlib.ExitStack() as stack:

        def mount(*folders):
            # The node keeps its own /sys/devices, so the links must lead to the generated one by its full path.
            for link in [each for each in (tmp_path / "sys").rglob("*") if each.is_symlink()]:
                ensure_link(link, str(link.resolve()))
            for top in (tmp_path / "dev").iterdir():
                assert not node.path(f"/dev/{top.name}").exists()
                stack.callback(node.run, "rm", "-rf", f"/dev/{top.name}")
            for file in filter(Path.is_file, (tmp_path / "dev").rglob("*")):
                (path := node.path(f"/{file.relative_to(tmp_path)}")).parent.mkdir(parents=True, exist_ok=True)
                os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(1, 5))
            for folder in folders:
                node.run("mount", "--bind", tmp_path / "sys" / folder, f"/sys/{folder}")
                stack.callback(node.run, "umount", f"/sys/{folder}")

        yield mount


def test_example_claim_gets_a_gpu_and_a_nic_on_one_root(
    cluster, node, namespace, driver, config, show, tmp_path, request
):
    tree, gpus, nics = FakeGpus(tmp_path), f"gpu.{driver}", f"net.{driver}"
    # Each NUMA node has one root. The first GPU and the first NIC have no partner.
    tree.intel(numa=0)
    paired_gpu, names = tree.intel(numa=1), {}
    for numa in (2, 1):
        address = tree.function("8086", "10ca", "020000", numa)
        name = names[address] = f"nic{os.urandom(3).hex()}"
        tree.bind(address, "igbvf")
        tree.write(folder := tree.folder(address) / "net" / name)
        ensure_link(folder / "device", "../..")
        ensure_link(tmp_path / "sys/class/net" / name, str(folder))
        node.run("ip", "link", "add", name, "type", "veth", "peer", "name", f"x{name}")
        request.addfinalizer(lambda name=name: node.run("sh", "-c", f"ip link del x{name} || true"))
    show("bus", "class")
    interfaces = {"fast": {"names": list(names.values())}}
    network = {"type": "network", "name": nics, "interfaces": interfaces, "cniPath": [cni_folder(node)]}
    cluster.start_agent("--config", config({"type": "gpu", "name": gpus}, network))
    namespace.wait_for("all four devices", lambda: [len(cluster.devices(each)) for each in (gpus, nics)] == [2, 2])
    published = {each: cluster.devices(each) for each in (gpus, nics)}
    assert len({next(iter(own.values()))["attributes"][ROOT]["string"] for own in published.values()}) == 2

    text = EXAMPLE.read_text().replace("gpu.gpu.example.com", gpus).replace("fast.net.example.com", nics)
    namespace.apply(harness.device_class(gpus), harness.device_class(nics), yaml.safe_load(text))
    namespace.run(harness.pod("aligned", templates=["gpu-and-nic"]))
    [claim] = namespace.get("Pod", "aligned")["status"]["resourceClaimStatuses"]
    results = namespace.allocated(claim["resourceClaimName"])
    chosen = {each["request"]: published[each["driver"]][each["device"]]["attributes"][BUS_ID] for each in results}
    assert chosen == {"gpu": {"string": paired_gpu}, "nic": {"string": list(names)[1]}}
    assert {"renderD129", "net1"} <= set(namespace.exec("aligned", "ls /dev/dri /sys/class/net").split())

    namespace.apply(harness.pod("unmet", templates=["gpu-and-nic"]))

    def is_refused():
        conditions = namespace.get("Pod", "unmet")["status"].get("conditions", ())
        return any("cannot allocate all claims" in each.get("message", "") for each in conditions)

    namespace.wait_for("the scheduler to refuse the pod", is_refused)
    # Both other devices are free, so only the constraint keeps that pod pending.
    namespace.apply(harness.claim("any", gpus, requests=[harness.request("gpu", gpus), harness.request("nic", nics)]))
    namespace.run(harness.pod("unaligned", claims=["any"]))
    assert not namespace.get("Pod", "unmet")["spec"].get("nodeName")
    namespace.delete("unmet", "aligned", "unaligned")


def test_pods_have_what_kubevirt_reads(cluster, namespace, driver, config, show, tmp_path):
    tree, addresses = Tree(tmp_path), ["0000:3b:00.1", "0000:3b:00.2"]
    for group, address in enumerate(addresses, 41):
        tree.insert(address, "8086:10ca", class_="020000", driver="vfio-pci", group=group)
        tree.link(f"/sys/kernel/iommu_groups/{group}/devices/{address}", tree.sysfs(address))
    tree.insert("0000:af:00.0", "10de:1eb8", driver="nvidia")
    uuids = [add_mdev(tmp_path, tree.sysfs("0000:af:00.0"), group) for group in (80, 81)]
    usb = tree.plug("3-1", "1050:0407", number=12)
    show("bus", "kernel")
    rules = {"my-nic": {"pci": {"vendor": "8086"}}, "vgpu": {"mdev": {"type": "GRID T4-1B"}}}
    token = {"token": {"usb": {"vendor": "1050"}, "mode": "0666"}}
    entries = [{"type": "vfio", "name": driver, "resources": rules}]
    cluster.start_agent("--config", config(*entries, {"type": "host", "name": f"usb.{driver}", "resources": token}))
    limits = {f"{driver}/my-nic": 1, f"{driver}/vgpu": 1, f"usb.{driver}/token": 1}
    for resource, count in zip(limits, (2, 2, 1), strict=True):
        cluster.wait_allocatable(resource, count)

    def wants(name):
        return harness.request(name, driver, cel=f"device.attributes['{driver}'].resource == '{name}'")

    namespace.apply(
        harness.device_class(driver),
        harness.claim("nic", driver, requests=[wants("my-nic")]),
        harness.claim_template("slice", driver, requests=[wants("vgpu")]),
    )
    as_qemu = {"securityContext": {"runAsUser": 107, "runAsGroup": 107}}
    namespace.run(harness.pod("by-claim", claims=["nic"], templates=["slice"], **as_qemu))
    namespace.run(harness.pod("by-limit", limits=limits, **as_qemu))

    def in_metadata(folder, name):
        text = namespace.exec("by-claim", f"cat /var/run/kubernetes.io/dra-device-attributes/{folder}/*-metadata.json")
        [alpha] = (each for each in map(json.loads, text.splitlines()) if each["apiVersion"].endswith("/v1alpha1"))
        [[device]] = (each["devices"] for each in alpha["requests"])
        return device["attributes"][name]["string"]

    # A shell drops a variable with a hyphen in its name, so the variables are read from the container's first process.
    environment = namespace.exec("by-limit", r"tr '\0' '\n' </proc/1/environ")
    env, domain = dict(re.findall("^(.*?)=(.*)", environment, re.MULTILINE)), driver.upper().replace(".", "_")
    nics = in_metadata("resourceclaims/nic/my-nic", BUS_ID), env[f"PCI_RESOURCE_{domain}_MY-NIC"]
    slices = in_metadata("resourceclaimtemplates/slice/vgpu", "mdevUUID"), env[f"MDEV_PCI_RESOURCE_{domain}_VGPU"]
    assert (sorted(nics), sorted(slices), env[f"USB_RESOURCE_USB_{domain}_TOKEN"]) == (addresses, uuids, "3:12")
    assert namespace.exec("by-limit", f"id -u; head -c 3 <>{usb} | wc -c").split() == ["107", "3"]
    namespace.delete("by-claim", "by-limit")
