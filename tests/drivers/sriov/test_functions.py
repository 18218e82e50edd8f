"""The SR-IOV plugin's config on a simulated node."""

import json
import shutil

import pytest

from devlet.sim import PodFailure, Request
from tests.drivers.sriov.conftest import PF, ROUTES, VFS, sriov

DRIVER = "sriov.intel.com"
RESOURCE = "intel.com/sriov_net_A"
VARIABLE = "PCIDEVICE_INTEL_COM_SRIOV_NET_A"


def info_file(node, address):
    return node.path(f"/var/run/k8s.cni.cncf.io/devinfo/dp/intel.com-sriov_net_A-{address}-device.json")


async def run_pod(node, api, count=1):
    if api == "limit":
        return await node.run_pod(limits={RESOURCE: count})
    return await node.run_pod(claims=[node.claim(Request(DRIVER, count=count))])


@pytest.mark.parametrize(
    ("selectors", "indexes"),
    [
        ({}, [0, 1, 2, 3]),
        ({"vendors": ["8086"], "devices": ["154c", "10ca"], "drivers": ["igbvf"]}, [0, 1, 2]),
        ({"vendors": ["15b3"]}, []),
        ({"pciAddresses": [VFS[1]]}, [1]),
        ({"pfNames": ["ENS1#0,2-7"]}, [0, 2, 3]),
        ({"pfNames": ["ens1#0", "ens1#1"]}, [0]),
        ({"pfNames": ["ens2"]}, []),
        ({"rootDevices": [f"{PF}#1-2"], "pfNames": ["ens1"]}, [1, 2]),
        ({"linkTypes": ["ether"]}, [0, 1, 2, 3]),
        ({"linkTypes": ["infiniband"]}, []),
        ({"acpiIndexes": ["101"]}, [2]),
        ({"isRdma": True}, [1]),
        ([{"pfNames": ["ens1#0"]}, {"drivers": ["vfio-pci"]}], [0, 3]),
    ],
)
async def test_selectors_pick_the_plugins_functions(nics, start, selectors, indexes):
    nics.rewrite(VFS[2], acpi_index=101)
    nics.rdma(VFS[1], 1)
    assert (await start(sriov(sriov_net_A=selectors))).get(RESOURCE, []) == [VFS[index] for index in indexes]


async def test_first_resource_has_a_function_whatever_its_prefix(start):
    config = sriov(
        a={"pfNames": ["ens1#0"]}, b={"resourcePrefix": "b.io", "selectors": {"pfNames": ["ens1#0-1"]}}, c={}
    )
    assert await start(config) == {"intel.com/a": VFS[:1], "b.io/b": VFS[1:2], "intel.com/c": VFS[2:]}


@pytest.mark.parametrize("route", ["own", "bond", "ovs", "ipv6", "unreadable"])
async def test_uplink_is_left_out(nics, start, route):
    if route == "bond":
        nics.link("/sys/class/net/uplink/upper_bond0", "/sys/class/net/bond0")
        nics.default_route("bond0")
    elif route == "ovs":
        nics.link("/sys/class/net/uplink/upper_ovs-system", "/sys/class/net/ovs-system")
        nics.default_route("br-ex")
    elif route == "ipv6":
        nics.path("/proc/1/net/route").write_text(ROUTES)
        nics.path("/proc/1/net/ipv6_route").write_text(f"{0:032} 00 {0:032} 00 {1:032} 00000400 1 0 00000003 uplink\n")
    elif route == "unreadable":
        nics.remove("/proc/1/net/route")
    nics.nic("0000:00:04.0", "idle", "8086:100e", "e1000")
    nics.path("/sys/class/net/idle/flags").write_text("0x1002\n")
    assert await start(sriov(whole={"drivers": ["e1000"]})) == {"intel.com/whole": ["0000:00:04.0"]}


@pytest.mark.parametrize("api", ["limit", "claim"])
async def test_pod_gets_the_plugins_nodes_variables_and_files(node, nics, start, api):
    nics.rdma(VFS[0], 4)
    nics.add("/dev/vhost-net", "/dev/net/tun")
    selectors = [{"isRdma": True}, {"drivers": ["vfio-pci"], "needVhostNet": True}]
    extra = {"*": {"token": "a", "zone": "z"}, VFS[3]: {"token": "b"}}
    await start(sriov(sriov_net_A={"selectors": selectors, "additionalInfo": extra}))

    container = (await run_pod(node, api, 2)).main

    rdma = {kind: f"/dev/infiniband/{kind}4" for kind in ("uverbs", "umad", "issm")}
    rdma["rdma_cm"] = "/dev/infiniband/rdma_cm"
    vfio = {"mount": "/dev/vfio/vfio", "dev-mount": "/dev/vfio/20"}
    vhost = {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"}
    assert set(container.device_nodes) == {*rdma.values(), *vfio.values(), *vhost.values()}
    assert sorted(container.env[VARIABLE].split(",")) == [VFS[0], VFS[3]]
    assert json.loads(container.env[f"{VARIABLE}_INFO"]) == {
        VFS[0]: {"generic": {"deviceID": VFS[0]}, "rdma": rdma | {"rdma_dev": "mlx5_4"}, "extra": extra["*"]},
        VFS[3]: {"generic": {"deviceID": VFS[3]}, "vfio": vfio, "vhost": vhost, "extra": {"token": "b", "zone": "z"}},
    }
    for address, more in ((VFS[0], {"rdma-device": "mlx5_4"}), (VFS[3], {})):
        expected = {"type": "pci", "version": "1.1.0", "pci": {"pci-address": address, **more}}
        assert json.loads(info_file(node, address).read_text()) == expected
        assert info_file(node, address).stat().st_mode & 0o777 == 0o444


async def test_accelerator_on_uio_has_its_node_and_no_file(node, nics, start):
    nics.insert("0000:05:00.0", "8086:0d90", "uio2", class_="120000", driver="igb_uio")
    offered = await start(sriov(sriov_net_A={"deviceType": "accelerator", "selectors": {"vendors": ["8086"]}}))
    assert offered == {RESOURCE: ["0000:05:00.0"]}
    container = (await run_pod(node, "limit")).main
    assert list(container.device_nodes) == ["/dev/uio2"]
    assert json.loads(container.env[f"{VARIABLE}_INFO"])["0000:05:00.0"]["uio"] == {"mount": "/dev/uio2"}
    assert not info_file(node, "0000:05:00.0").exists()


async def test_group_without_an_iommu_has_the_plain_name_in_the_container(node, nics, start):
    nics.path("/sys/kernel/iommu_groups/20/name").write_text("vfio-noiommu\n")
    nics.path("/dev/vfio/20").rename(nics.path("/dev/vfio/noiommu-20"))
    await start(sriov(sriov_net_A={"drivers": ["vfio-pci"]}))
    assert (await run_pod(node, "claim")).main.device_nodes["/dev/vfio/20"].host_path == "/dev/vfio/noiommu-20"


async def test_group_that_is_not_viable_is_unhealthy(nics, start):
    nics.nic("0000:02:00.0", "neighbour", group=20)
    assert await start(sriov(sriov_net_A={"drivers": ["vfio-pci"]})) == {}


@pytest.mark.parametrize("exclude", [False, True])
async def test_slices_have_what_multus_reads_and_topology_can_be_excluded(node, start, exclude):
    await start(sriov(sriov_net_A={"selectors": {"pfNames": ["ens1#1"]}, "excludeTopology": exclude}))
    [device] = (await node.until(lambda: node.published(DRIVER))).values()
    expected = {
        "k8s.cni.cncf.io/deviceID": {"string": VFS[1]},
        "k8s.cni.cncf.io/resourceName": {"string": RESOURCE},
        "resource.kubernetes.io/pciBusID": {"string": VFS[1]},
        "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
        "resource.kubernetes.io/numaNode": {"int": 1},
    }
    assert expected.items() <= device["attributes"].items()
    await run_pod(node, "limit")
    checkpoint = json.loads(node.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").read_text())
    assert checkpoint["Data"]["PodDeviceEntries"][0]["DeviceIDs"] == {"-1" if exclude else "1": [VFS[1]]}


async def test_running_pod_is_adopted_while_its_interface_and_rdma_device_are_in_it(node, nics, start):
    for index in (0, 1):
        nics.rdma(VFS[index], index)
    config = sriov(sriov_net_A={"pfNames": ["ens1"], "linkTypes": ["ether"], "isRdma": True})
    await start(config)
    pod = await run_pod(node, "limit")
    held = pod.main.env[VARIABLE]
    nics.move_into_pod(held)
    await node.stop_agent()
    for folder in (DRIVER, "_devlet"):
        shutil.rmtree(node.path(f"/var/lib/kubelet/plugins/{folder}"))
    info_file(node, held).unlink()

    assert await start(config) == {RESOURCE: VFS[:2]}

    await node.until(info_file(node, held).exists)
    assert {held, (await run_pod(node, "claim")).main.env[VARIABLE]} == set(VFS[:2])


async def test_function_that_is_not_back_is_healthy_and_a_pod_waits_for_its_rdma_device(node, nics, start):
    nics.nic("0000:02:00.0", "whole")
    nics.rdma("0000:02:00.0", 0)
    nics.move_into_pod("0000:02:00.0")
    assert await start(sriov(sriov_net_A={"linkTypes": ["ether"], "isRdma": True})) == {RESOURCE: ["0000:02:00.0"]}
    pod = node.create_pod(claims=[node.claim(Request(DRIVER))])
    with pytest.raises(PodFailure, match="verbs"):
        await node.sync_pod(pod)
    nics.rdma("0000:02:00.0", 0)
    assert "/dev/infiniband/uverbs0" in (await node.sync_pod(pod)).main.device_nodes


async def test_function_has_one_owner_among_entries(node, start):
    other = "drivers: [{type: host, name: vm.example.com, resources: {nic: {pci: {driver: vfio-pci}}}}]"
    await start(sriov(sriov_net_A={"drivers": ["vfio-pci"]}), other)
    pod = await node.run_pod(limits={"vm.example.com/nic": 1})
    await node.until(lambda: not node.healthy(RESOURCE))
    await node.delete_pod(pod)
    await node.until(lambda: node.healthy(RESOURCE))
    await run_pod(node, "limit")
    await node.until(lambda: not node.healthy("vm.example.com/nic"))


async def test_claim_waits_for_its_function_to_be_bound_after_a_reboot_and_gets_the_new_group(node, nics, start):
    config = sriov(sriov_net_A={"drivers": ["vfio-pci"]})
    await start(config)
    pod = await run_pod(node, "claim")
    await node.reboot()
    nics.unplug(VFS[3])
    nics.nic(VFS[3], "ens1v3", group=21)
    await start(config)
    with pytest.raises(PodFailure, match="vfio-pci"):
        await node.sync_pod(pod)
    nics.nic(VFS[3], None, driver="vfio-pci", group=21)
    assert set((await node.sync_pod(pod)).main.device_nodes) == {"/dev/vfio/vfio", "/dev/vfio/21"}
