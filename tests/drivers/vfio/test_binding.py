"""Taking a group from its own drivers for a pod, and giving it back."""

import asyncio
import errno
import os
import shutil

import pytest

import devlet
from devlet.config import load_config
from devlet.core.usage import MISSING
from devlet.drivers.vfio import binding
from devlet.drivers.vfio.binding import write as real_write
from devlet.sim import PodFailure, Request
from tests.drivers.vfio.crashes import NAME, RESOURCE, is_free_for_others
from tests.drivers.vfio.kernel import GPU, NIC, SOUND

OWN, TAKEN = ("igbvf", "(null)"), ("vfio-pci", "vfio-pci")
TAKE_GPU = "gpu: {pci: {vendor: 1002, class: '03'}, bind: true}"


def allocation_of(driver):
    devices = tuple(each for each in driver.discover() if isinstance(each, devlet.Device))
    return devlet.Allocation(id="a", devices=devices, exclusive=devices, params=None, api="dra")


@pytest.mark.parametrize(
    "before",
    [OWN, ("igbvf", "vfio-pci"), ("uio_pci_generic", "uio_pci_generic"), (None, "(null)"), (None, "none"), TAKEN],
)
def test_function_ends_with_the_driver_and_override_that_it_had(kernel, driver, before):
    kernel.nic(driver=before[0], override=before[1])
    allocation = allocation_of(vfio := driver())
    for _ in range(2):
        edits = vfio.prepare(allocation)
        assert kernel.binding() == TAKEN
    assert [node.host_path for node in edits.device_nodes] == ["/dev/vfio/42", "/dev/vfio/vfio"]
    for _ in range(2):
        vfio.release(allocation)
        assert kernel.binding() == before


def test_each_function_of_a_card_returns_to_its_own_driver_and_a_bridge_is_left_alone(kernel, driver):
    kernel.card()
    kernel.function(bridge := "0000:64:00.0", "1002:1479", "060400", "pcieport", 7)
    allocation = allocation_of(vfio := driver(TAKE_GPU))
    assert vfio.prepare(allocation).env == {"VFIO_DEVICE_0000_65_00_0": f"{GPU},{SOUND}"}
    assert [kernel.binding(each)[0] for each in (bridge, GPU, SOUND)] == ["pcieport", "vfio-pci", "vfio-pci"]
    vfio.release(allocation)
    assert [kernel.binding(each)[0] for each in (bridge, GPU, SOUND)] == ["pcieport", "amdgpu", "snd_hda_intel"]


def test_function_gets_the_variant_driver_that_the_kernel_names(kernel, driver):
    kernel.nic()
    kernel.needs_variant()
    kernel.load("igb-vfio-pci")
    (vfio := driver()).prepare(allocation_of(vfio))
    assert kernel.binding() == ("igb-vfio-pci", "igb-vfio-pci")


def test_function_without_an_iommu_gets_its_group_when_it_is_bound(kernel, driver):
    kernel.nic(group=None)
    kernel._write(kernel.path("/sys/module/vfio/parameters"), enable_unsafe_noiommu_mode="Y")
    edits = (vfio := driver()).prepare(allocation_of(vfio))
    assert edits.device_nodes[0].host_path == "/dev/vfio/noiommu-0"


def test_nothing_is_taken_if_the_node_has_begun_to_use_one_of_the_groups(kernel, driver):
    kernel.nic()
    kernel.nic(other := "0000:3b:00.2", group=43)
    allocation = allocation_of(vfio := driver())
    (kernel.sysfs(other) / "net/eth1/flags").write_text("0x1003\n")
    with pytest.raises(devlet.NotYet, match=other):
        vfio.prepare(allocation)
    assert [kernel.binding(), kernel.binding(other)] == [OWN, OWN]


def test_other_card_at_the_same_address_is_neither_taken_nor_given_the_old_driver(kernel, driver):
    kernel.nic()
    (vfio := driver()).prepare(allocation := allocation_of(vfio))
    kernel.remove_driver(NIC)
    kernel.rewrite(NIC, device="0x0953", driver_override="(null)")
    with pytest.raises(devlet.NotYet):
        vfio.prepare(allocation)
    vfio.release(allocation)
    assert kernel.binding() == (None, "(null)")


def test_function_that_vfio_refuses_goes_back(kernel, driver, monkeypatch):
    def refuse(file, text, lock):
        if file.match("vfio-pci/bind"):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        kernel.write(file, text, lock)

    kernel.nic()
    monkeypatch.setattr(binding, "write", refuse)
    with pytest.raises(devlet.Rejected, match=NIC):
        (vfio := driver()).prepare(allocation := allocation_of(vfio))
    vfio.release(allocation)
    assert kernel.binding() == OWN


def test_release_ends_if_the_functions_own_driver_has_been_unloaded(kernel, driver):
    kernel.nic()
    (vfio := driver()).prepare(allocation := allocation_of(vfio))
    shutil.rmtree(kernel.path("/sys/bus/pci/drivers/igbvf"))
    vfio.release(allocation)
    assert kernel.binding() == (None, "(null)")


def test_release_waits_for_udev_but_not_for_ever(kernel, driver, monkeypatch):
    kernel.nic()
    kernel._write(records := kernel.path("/run/udev/data"), n5="E:ID_NET_NAME=eth1")
    (vfio := driver()).prepare(allocation := allocation_of(vfio))
    (records / "n5").unlink()
    for _ in ("no record", "a record that udev has not finished"):
        with pytest.raises(devlet.NotYet):
            vfio.release(allocation)
        kernel._write(records, n5="E:ID_RENAMING=1")
    with monkeypatch.context() as patch:
        patch.setattr(binding, "RETURN_SECONDS", 0)
        vfio.release(allocation)
    kernel._write(records, n5="E:ID_NET_NAME=eth1")
    vfio.release(allocation)


async def test_hung_unbind_blocks_no_hook_and_no_later_agent_acts_beside_it(kernel, node, driver, monkeypatch):
    def hang_in_unbind(file, text, lock):
        (real_write if file.is_fifo() else kernel.write)(file, text, lock)

    def has_released():
        try:
            driver().release(allocation)
        except devlet.NotYet:
            return False
        return True

    kernel.nic()
    (unbind := kernel.path("/sys/bus/pci/drivers/igbvf/unbind")).unlink()
    os.mkfifo(unbind)
    monkeypatch.setattr(binding, "write", hang_in_unbind)
    monkeypatch.setattr(binding, "WRITE_SECONDS", 0.01)
    try:
        with pytest.raises(devlet.NotYet, match=NIC):
            (vfio := driver()).prepare(allocation := allocation_of(vfio))
        kernel.remove_driver(NIC)  # Linux removes the link before it waits.
        assert (has_released(), kernel.binding()) == (False, (None, "vfio-pci"))
    finally:
        assert unbind.read_text() == f"{NIC}\n"
    await node.until(has_released)
    assert kernel.binding() == OWN


def test_kernels_error_reaches_the_caller(tmp_path):
    with (tmp_path / "lock").open("w") as lock, pytest.raises(FileNotFoundError):
        real_write(tmp_path / "gone", NIC, lock.fileno())


@pytest.mark.parametrize("pod_returns", [True, False])
@pytest.mark.parametrize("at_boot", [OWN, TAKEN])
async def test_after_a_reboot_only_that_boots_binding_counts(kernel, node, config, at_boot, pod_returns):
    kernel.nic()
    await node.start_agent(*load_config(config()))
    pod = await node.run_pod(claims=[node.claim(Request(NAME))])
    await node.reboot()
    kernel.remove_driver(NIC)
    kernel.nic(group=9, driver=at_boot[0], override=at_boot[1])
    await node.start_agent(*load_config(config()))
    if pod_returns:
        await node.sync_pod(pod)
        assert (kernel.binding(), set(pod.main.device_nodes)) == (TAKEN, {"/dev/vfio/9", "/dev/vfio/vfio"})
    await node.delete_pod(pod)
    assert kernel.binding() == at_boot


async def test_held_function_stays_healthy_and_is_given_back_after_its_rule_has_gone(kernel, node, config):
    kernel.nic()
    await node.start_agent(*load_config(config("nic: {pci: {driver: igbvf}, bind: true}")))
    pod = await node.run_pod(limits={RESOURCE: 1})
    await node.stop_agent()
    await node.start_agent(*load_config(config("nic: {pci: {driver: other}}")))
    await node.restart_container(pod)
    assert node.healthy(RESOURCE) == [NIC]
    await node.delete_pod(pod)
    await node.until(lambda: kernel.binding() == OWN)


async def test_card_of_two_entries_has_one_holder_and_returns_to_both(kernel, node, config):
    kernel.card()
    other, for_vm, for_containers = "gpu.example.com", f"{NAME}/gpu", "gpu.example.com/gpu"
    entry = f"{{type: host, name: {other}, resources: {{gpu: {{pci: {{driver: amdgpu}}}}}}}}"
    await node.start_agent(*load_config(config(TAKE_GPU, entry)))
    for first, second, driver in [(for_vm, for_containers, "vfio-pci"), (for_containers, for_vm, "amdgpu")]:
        await node.until(lambda: node.healthy(for_vm) and node.healthy(for_containers))
        pod = await node.run_pod(limits={first: 1})
        with pytest.raises(PodFailure):
            await node.run_pod(limits={second: 1})
        assert kernel.binding(GPU)[0] == driver
        await node.until(lambda second=second: not node.healthy(second))
        await node.delete_pod(pod)
    await node.until(lambda: node.healthy(for_vm) and node.healthy(for_containers))


async def test_function_returns_when_another_entrys_pod_gives_it_up_with_no_event(kernel, node, config):
    class Nics(devlet.Driver):
        name = "nic.example.com"

        def discover(self):
            yield devlet.Device("eth1", "nic", occupies=[f"pci/{NIC}/net/0"])

        def prepare(self, allocation):
            interface.rename(kernel.path("/in-pod"))

        def release(self, allocation):
            kernel.path("/in-pod").rename(interface)

    kernel.nic()
    interface = kernel.sysfs(NIC) / "net/eth1"
    await node.start_agent(Nics)
    pod = await node.run_pod(claims=[node.claim(Request(Nics.name))])
    await node.start_agent(*load_config(config()))
    assert not node.healthy(RESOURCE)
    await node.delete_pod(pod)
    await node.until(lambda: node.healthy(RESOURCE))


async def test_entry_that_was_a_host_entry_lets_its_holder_end(kernel, node, config):
    kernel.nic(driver="vfio-pci")
    rule = "nic: {pci: {driver: vfio-pci}}"
    await node.start_agent(*load_config(config(rule, type="host")))
    pod = await node.run_pod(limits={RESOURCE: 1})
    await node.stop_agent()
    await node.start_agent(*load_config(config(rule)))
    with pytest.raises(PodFailure):
        await node.run_pod(limits={RESOURCE: 1})
    await node.delete_pod(pod)
    await node.until(lambda: node.healthy(RESOURCE) == [NIC])


async def test_claim_for_the_nic_keeps_its_turn_while_the_function_is_on_vfio(kernel, node, config, caplog):
    class Nics(devlet.Driver):
        name = "nic.example.com"
        fixed_resources = ("nic",)

        def discover(self):
            return [devlet.Device("eth1", "nic", occupies=[f"pci/{NIC}/net/0"])] * is_listed

    is_listed = True
    caplog.set_level("INFO")
    kernel.nic()
    await node.start_agent(*load_config(config()))
    nics = await node.start_agent(Nics)
    waiting = node.create_pod(claims=[node.claim(Request(Nics.name))])
    first = await node.run_pod(limits={RESOURCE: 1})
    starting = asyncio.create_task(node.sync_pod(waiting))
    await node.until(lambda: "waiting:" in caplog.text)
    is_listed = False
    nics.agent.runtimes[0].driver.changed()
    await node.until(lambda: MISSING in caplog.text)
    await node.delete_pod(first)
    await node.until(lambda: is_free_for_others(node))

    with pytest.raises(PodFailure):
        await node.run_pod(limits={RESOURCE: 1})
    is_listed = True
    nics.agent.runtimes[0].driver.changed()
    await starting
