"""NVIDIA's GPUs through the real bindings and the fake library: discovery, health, links, and the driver's failures."""

import threading
from types import SimpleNamespace

import pynvml
import pytest
from click.testing import CliRunner

from dev.harness import fake_nvml
from dev.harness.fake_gpus import FakeGpus
from dev.harness.fake_nvml import NVSWITCH, REBOOT, RESET, FakeNvml
from dev.harness.fake_nvml.mig import FakeMig
from dev.harness.waiting import wait_for
from devlet import Allocation, Device, NotYet, Rejected, Skipped, Version
from devlet.agent.host import NodeHost
from devlet.cli.devices import devices as devices_command
from devlet.cli.doctor import doctor as doctor_command
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.nvidia import library, maker
from devlet.drivers.gpu.settings import GpuSettings, Rule
from devlet.platform.root import HostRoot


class Node:
    """The driver on a host with the fake. It stands in for the agent, so that each test decides when to discover."""

    def __init__(self, root):
        self.root, self.fake = root, FakeNvml(root)
        self.held, self.woken, self.driver = [], threading.Event(), None
        self.boot("first")

    def boot(self, name):
        (folder := self.root / "proc/sys/kernel/random").mkdir(parents=True, exist_ok=True)
        (folder / "boot_id").write_text(name)

    def start(self, *, agent=True, **settings):
        self.stop()
        self.driver = Gpus()
        self.driver.name, self.driver.settings = "gpu.example.com", GpuSettings(**settings)
        self.driver.host = NodeHost("node", HostRoot(self.root), "/data")
        if agent:
            self.driver._devlet_link = SimpleNamespace(changed=self.woken.set, allocations=lambda: self.held)
        return self.devices()

    def stop(self):
        if self.driver:
            self.driver.stop()
            wait_for("NVML to be shut down", lambda: not self.fake.in_use)

    def devices(self):
        found = list(self.driver.discover())
        self.skipped = {each.name: each.reason for each in found if isinstance(each, Skipped)}
        return [each for each in found if isinstance(each, Device)]

    def faults(self):
        return [device.fault for device in self.devices()]

    def after(self, event):
        """The faults, once the driver has noticed the event by itself."""
        self.woken.clear()
        event()
        assert self.woken.wait(30)
        return self.faults()

    def prepare(self, device):
        self.held.append(Allocation(id="a", devices=(device,), exclusive=(device,), params=None, api="dra"))
        return self.driver.prepare(self.held[-1])


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "YIELD_SECONDS", 0.05)
    node = Node(tmp_path)
    yield node
    for each in (node.fake, *node.fake.gpus):
        each.mend()
    node.stop()


@pytest.fixture
def gpus(node):
    return [node.fake.add_gpu(), node.fake.add_gpu()]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(library, "CALL_SECONDS", 0.5)


@pytest.fixture
def no_lingering(monkeypatch):
    monkeypatch.setattr(maker, "LINGER_SECONDS", 0)


def nvml_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("NVML")]


def test_gpu_has_the_attributes_of_nvidias_own_driver(node):
    gpu = node.fake.add_gpu(minor=5)
    [device] = node.start()
    assert (device.id, device.fault, device.capacity, node.skipped) == (gpu.uuid, None, {"memory": "80Gi"}, {})
    assert [each.host_path for each in device.edits.device_nodes] == ["/dev/nvidia5"]
    expected = {
        "model": "NVIDIA H100 80GB HBM3",
        "architecture": "Hopper",
        "brand": "Nvidia",
        "addressingMode": "HMM",
        "cudaComputeCapability": Version("9.0.0"),
        "driverVersion": Version("580.159.4"),
        "cudaDriverVersion": Version("13.0.0"),
        "resource.kubernetes.io/pciBusID": gpu.address,
    }
    assert device.attributes.items() >= expected.items()


def test_what_an_old_driver_cannot_tell_is_left_out(node):
    node.fake.add_gpu(memory=None, recovery=None)
    node.fake.install("470.82", without=["nvmlDeviceGetAddressingMode", "nvmlDeviceGetNvLinkState"])
    node.fake.load_module("470.82")
    [device] = node.start()
    assert (device.fault, device.capacity, node.skipped) == (None, {}, {})
    assert device.attributes["driverVersion"] == Version("470.82.0") and "addressingMode" not in device.attributes


def test_display_adapter_of_a_dgx_station_is_not_offered(node):
    gpu = node.fake.add_gpu(name="NVIDIA DGX Display")
    assert node.start() == [] and gpu.uuid in node.skipped


def test_fatal_xid_marks_every_part_of_its_gpu_only(node, gpus):
    mig = FakeMig(gpus[0])
    first, _ = mig.create(19, 0), mig.create(19, 1)
    node.start(resources={"gpu": Rule(shares=3)})
    one, other, whole = node.after(lambda: gpus[0].xid(48, gpu_instance=first))
    assert "48" in one and one == other and whole is None


@pytest.mark.parametrize("xid", [13, 31, 43, 45, 68, 109, 63, 94])
def test_xid_that_leaves_the_gpu_usable_marks_nothing(node, gpus, xid):
    node.start()
    gpus[0].xid(xid)
    gpus[1].xid(48)
    wait_for("the later XID", lambda: node.faults()[1])
    assert node.faults()[0] is None


def test_contained_xid_is_fatal_if_the_driver_cannot_say_otherwise(node):
    gpu = node.fake.add_gpu(recovery=None)
    node.start()
    assert "94" in node.after(lambda: gpu.xid(94))[0]


@pytest.mark.parametrize("recovery", [None, fake_nvml.NO_ACTION])
def test_fault_with_no_proof_of_recovery_lasts_until_a_reboot(node, recovery):
    gpu = node.fake.add_gpu(recovery=recovery)
    node.start()
    [fault] = node.after(lambda: gpu.xid(48))
    assert fault and node.start()[0].fault == fault
    node.boot("second")
    assert node.start()[0].fault is None


def test_operator_ends_a_fault_by_deleting_the_file_that_it_names(node, gpus):
    node.start()
    fault, _ = node.after(lambda: gpus[0].xid(48))
    node.driver.host.path(fault.split()[-1]).unlink()
    assert node.faults() == [None, None]


def test_damaged_record_is_still_a_fault(node, gpus):
    node.start()
    fault, _ = node.after(lambda: gpus[0].xid(48))
    node.driver.host.path(fault.split()[-1]).write_bytes(b"\xff{")
    assert node.start()[0].fault


def test_fault_clears_after_the_reset_that_the_driver_asked_for(node, gpus):
    node.start()
    assert node.after(lambda: gpus[0].xid(95, recovery=RESET))[0]
    assert "95" in node.start()[0].fault
    gpus[0].reset()
    assert node.faults() == [None, None]
    assert node.start()[0].fault is None


def test_failed_query_is_no_proof_of_recovery(node, gpus):
    node.start()
    node.after(lambda: gpus[0].xid(95, recovery=RESET))
    gpus[0].reset()
    gpus[0].fail(999, "nvmlDeviceGetFieldValues")
    assert "95" in node.faults()[0]


def test_fault_that_needs_a_reboot_outlasts_a_reset(node, gpus):
    node.start()
    node.after(lambda: gpus[0].xid(119, recovery=REBOOT))
    gpus[0].reset()
    assert node.faults()[0]


def test_lost_gpu_is_faulty_until_it_answers_again(node, gpus):
    node.start()
    lost, other = node.after(gpus[0].lose)
    assert lost and other is None
    assert [device.id for device in node.start()] == [gpus[1].uuid] and gpus[0].address in node.skipped
    gpus[0].reset()
    assert node.faults() == [None, None]


def test_fault_is_kept_while_it_cannot_be_saved(node, gpus):
    node.start()
    (obstacle := node.root / f"data/nvidia-fault-{gpus[0].address}.tmp").mkdir()
    assert node.after(lambda: gpus[0].xid(48))[0] and node.faults()[0]
    obstacle.rmdir()
    node.faults()
    assert node.start()[0].fault


def test_command_beside_the_agent_writes_nothing(node, gpus):
    gpus[0].set(recovery=RESET)
    assert node.start(agent=False)[0].fault
    assert not list((node.root / "data").iterdir())


def test_driver_that_loads_late_is_found(node, gpus):
    node.fake.load_module(None)
    assert node.start() == [] and "not loaded" in node.skipped["nvidia"]
    node.fake.load_module()
    assert node.faults() == [None, None] and not node.skipped


def test_upgrade_is_a_mismatch_until_the_module_is_reloaded(node, gpus):
    node.start()
    node.fake.install("590.44.01")
    assert all("versions" in fault for fault in node.faults())
    assert not node.fake.in_use
    node.fake.load_module("590.44.01")
    found = {(device.fault, device.attributes["driverVersion"]) for device in node.devices()}
    assert found == {(None, Version("590.44.1"))}
    assert node.after(lambda: gpus[1].xid(48))[1]


def test_missing_call_is_named_and_heals_when_the_same_file_is_replaced(node, gpus):
    node.fake.install(without=["nvmlDeviceGetMinorNumber"])
    assert node.start() == [] and "nvmlDeviceGetMinorNumber" in node.skipped[gpus[0].address]
    node.fake.install()
    assert node.faults() == [None, None]


@pytest.mark.parametrize("function", ["nvmlEventSetCreate", "nvmlDeviceRegisterEvents", "nvmlEventSetWait_v2"])
def test_gpus_whose_xids_cannot_be_received_are_offered_with_a_warning(node, gpus, function):
    node.fake.install(without=[function])
    node.start()
    wait_for("the warning", lambda: node.faults() == [None, None] and function in str(node.skipped))


def test_broken_library_is_named(node, gpus):
    node.fake.library.resolve().write_text("half a download")
    assert node.start() == [] and "libnvidia-ml.so" in node.skipped["nvidia"]


@pytest.mark.parametrize("function", ["all", "nvmlDeviceRegisterEvents", "nvmlDeviceGetName"])
def test_hung_gpu_hides_no_other_and_keeps_one_thread(node, gpus, impatient, function):
    gpus[0].hang(function)
    node.start()
    for _ in range(5):
        assert [(device.id, device.fault) for device in node.devices()] == [(gpus[1].uuid, None)]
    assert "not returned" in node.skipped[gpus[0].address]
    assert sum(gpus[0].address in thread.name for thread in nvml_threads()) == 1
    gpus[0].mend()
    wait_for("the GPU to heal", lambda: node.faults() == [None, None])


def test_hung_start_keeps_one_thread_and_heals(node, gpus, impatient):
    node.fake.hang("nvmlInitWithFlags")
    node.start()
    for _ in range(5):
        assert node.devices() == [] and "not returned" in node.skipped["nvidia"]
    assert len(nvml_threads()) == 1
    assert node.after(node.fake.mend) == [None, None]


def test_hung_wait_for_events_is_reported(node, gpus, impatient):
    node.fake.hang("nvmlEventSetWait_v2")
    node.start()
    wait_for("the warning", lambda: node.faults() == [None, None] and "not returned" in str(node.skipped))


def test_failed_wait_for_events_is_begun_again(node, gpus, monkeypatch):
    monkeypatch.setattr(maker, "_BROKEN_WATCH_SECONDS", 0)
    node.start()
    node.after(lambda: node.fake.fail(999, "nvmlEventSetWait_v2"))
    node.fake.mend()
    wait_for("the warning to end", lambda: node.devices() and not node.skipped)
    gpus[0].xid(48)
    wait_for("the XID", lambda: node.faults()[0])


def test_nvml_is_initialised_only_while_a_gpu_is_held(node, gpus, no_lingering):
    first, _ = node.start()
    wait_for("NVML to be shut down", lambda: not node.fake.in_use)
    node.fake.hang("nvmlInitWithFlags")  # A rescan of free GPUs must not get here.
    assert node.faults() == [None, None]
    node.fake.mend()
    node.prepare(first)
    assert node.fake.in_use and node.after(lambda: gpus[0].xid(48))[0]
    node.held.clear()
    wait_for("NVML to be shut down", lambda: not node.fake.in_use)


@pytest.mark.parametrize(("code", "error"), [(fake_nvml.GPU_IS_LOST, Rejected), (999, NotYet)])
def test_gpu_that_broke_while_it_was_free_is_not_handed_out(node, gpus, no_lingering, code, error):
    first, _ = node.start()
    wait_for("NVML to be shut down", lambda: not node.fake.in_use)
    gpus[0].fail(code)
    with pytest.raises(error, match=first.id):
        node.prepare(first)


def test_gpu_can_go_to_vfio_and_back_while_another_is_held(node, gpus):
    node.prepare(node.start()[1])
    gpus[0].bind("vfio-pci")
    assert [device.id for device in node.devices()] == [gpus[1].uuid] and not node.skipped
    gpus[0].bind("nvidia")
    assert node.faults() == [None, None]
    assert node.after(lambda: gpus[1].xid(48))[1]


def test_nvml_is_shut_down_for_an_unbind_that_waits_for_it(node, gpus):
    node.prepare(node.start()[1])
    gpus[0].begin_unbind()  # No uevent comes, so nothing runs `discover`.
    wait_for("NVML to be shut down", lambda: not node.fake.in_use)
    assert node.woken.wait(30)
    assert [device.id for device in node.devices()] == [gpus[1].uuid] and not node.skipped
    assert node.after(lambda: gpus[1].xid(48))[0]


def preferred_pair(node):
    devices = node.start()
    node.fake.hang()  # Choosing must not depend on NVML.
    return {devices.index(each) for each in node.driver.prefer(devices, [], 2)}


def test_nvlink_counts_for_more_than_a_shared_bridge(node):
    gpus = [node.fake.add_gpu(bridge=bridge) for bridge in (0, 0, 1, 2)]
    for one, other, count in ((0, 2, 1), (1, 3, 2)):
        gpus[one].link(*[gpus[other].address] * count)
        gpus[other].link(*[gpus[one].address] * count)
    assert preferred_pair(node) == {1, 3}


def test_gpus_on_an_nvswitch_are_close(node):
    for gpu in [node.fake.add_gpu() for _ in range(4)][2:]:
        gpu.link(NVSWITCH, NVSWITCH)
    assert preferred_pair(node) == {2, 3}


def test_bridges_decide_if_the_links_cannot_be_read(node):
    for bridge in (0, 1, 2, 1):
        node.fake.add_gpu(bridge=bridge)
    node.fake.fail(999, "nvmlDeviceGetNvLinkState")
    assert preferred_pair(node) == {1, 3}


@pytest.mark.parametrize("function", ["nvmlDeviceGetAddressingMode", "nvmlDeviceGetBrand"])
def test_attribute_that_cannot_be_read_hides_no_gpu(node, gpus, function):
    node.fake.fail(pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH, function)
    assert [device.fault for device in node.start()] == [None, None]


def test_device_that_was_granted_while_the_entry_had_another_type_is_only_released(node, gpus, no_lingering):
    old = Device("card", "gpu")
    node.held.append(allocation := Allocation(id="a", devices=(old,), exclusive=(old,), params=None, api="dra"))
    node.start()
    wait_for("NVML to be shut down", lambda: not node.fake.in_use)
    assert node.faults() == [None, None] and not node.skipped
    node.driver.release(allocation)


def test_nothing_is_prepared_before_the_driver_has_listed_the_gpu(node, gpus):
    first, _ = node.start()
    node.fake.load_module(None)
    node.start()
    with pytest.raises(NotYet, match="not loaded"):
        node.prepare(first)


FAILURES = {
    "not loaded": lambda fake: fake.load_module(None),
    "different versions": lambda fake: fake.load_module("535.1.2"),
    "nvmlDeviceGetMinorNumber": lambda fake: fake.install(without=["nvmlDeviceGetMinorNumber"]),
    "not returned": lambda fake: fake.gpus[0].hang(),
}


@pytest.mark.parametrize("command", ["devices", "devices --config", "doctor --config"])
@pytest.mark.parametrize("cause", FAILURES)
def test_commands_print_each_failure_of_the_driver_on_one_line(node, impatient, monkeypatch, cause, command):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    node.fake.add_gpu()
    other = FakeGpus(node.root).amd()
    FAILURES[cause](node.fake)
    (config := node.root / "devlet.yaml").write_text("drivers: [{type: gpu, name: gpu.example.com}]")
    name, *flags = command.replace("--config", f"--config={config}").split()
    commands = {"devices": devices_command, "doctor": doctor_command}
    result = CliRunner().invoke(commands[name], [*flags, f"--host-root={node.root}", "--node-name=node"])
    assert not isinstance(result.exception, Exception)
    assert sum(cause in line for line in result.output.splitlines()) == 1
    assert ("usable devices: 1" if name == "doctor" else other) in result.output
    node.fake.gpus[0].mend()
    wait_for("NVML to be shut down", lambda: not node.fake.in_use)


@pytest.mark.parametrize(("content", "boots"), [(b"", 0), (b"\0" * 80, 0), (b"\xff{", 1)])
def test_damaged_record_does_not_outlast_every_reboot(node, gpus, content, boots):
    node.start()
    fault, _ = node.after(lambda: gpus[0].xid(48))
    node.driver.host.path(fault.split()[-1]).write_bytes(content)
    for _ in range(boots):
        assert node.start()[0].fault
    node.boot("second")
    assert node.start()[0].fault is None
