import threading

import pytest
import yaml

from dev.harness.fake_gpus import FakeGpus
from dev.harness.fake_nvml import FakeNvml
from devlet import Device, Driver
from devlet.config import entry_for
from devlet.drivers.gpu.amd import Amd
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.settings import Rule
from devlet.drivers.gpu.survey import example_entry, survey
from devlet.testing import Unschedulable
from tests.doctor.hosts import equip, examine
from tests.drivers.gpu.trees import NAME, driver_on

RESOURCE = f"{NAME}/gpu"


@pytest.fixture
def tree(devlet_node):
    return FakeGpus(devlet_node.path("/"))


def start(node, *entries):
    node.write("/etc/devlet.yaml", yaml.safe_dump({"drivers": entries}, sort_keys=False))
    node.start_config(node.path("/etc/devlet.yaml"))


def test_one_claim_selects_by_memory_across_makers(devlet_node, tree):
    tree.intel()
    tree.amd(memory=8 << 30)
    large = tree.amd(memory=16 << 30)
    start(devlet_node, {"type": "gpu", "name": NAME})
    assert len(devlet_node.healthy(RESOURCE)) == 3
    capacity = f'device.capacity["{NAME}"]'
    selector = f'"memory" in {capacity} && {capacity}.memory.compareTo(quantity("16Gi")) >= 0'
    pod = devlet_node.run_pod(claims=[devlet_node.claim(selector=selector)])
    assert set(pod.device_nodes) == {"/dev/kfd", "/dev/dri/card9", "/dev/dri/renderD137"}
    assert large not in devlet_node.healthy(RESOURCE)


@pytest.mark.devlet_node(gates=True)
def test_limit_and_claims_share_the_memory_of_one_gpu(devlet_node, tree):
    tree.amd(memory=16 << 30)
    start(devlet_node, {"type": "gpu", "name": NAME, "resources": {"gpu": {"shares": 4}}})
    by_limit = devlet_node.run_pod(limits={RESOURCE: 1})
    by_claim = devlet_node.run_pod(claims=[devlet_node.claim(capacity={"memory": "8Gi"})])
    assert by_limit.device_nodes == by_claim.device_nodes
    with pytest.raises(Unschedulable):
        devlet_node.run_pod(claims=[devlet_node.claim(capacity={"memory": "5Gi"})])
    devlet_node.run_pod(claims=[devlet_node.claim(capacity={"memory": "4Gi"})])


def test_limit_gets_linked_gpus(devlet_node, tree):
    for hive in (1, 0, 1, 0):
        tree.amd(hive=hive)
    start(devlet_node, {"type": "gpu", "name": NAME})
    assert {"/dev/dri/card0", "/dev/dri/card16"} < set(devlet_node.run_pod(limits={RESOURCE: 2}).device_nodes)


def test_maker_that_hangs_over_links_refuses_no_pod(devlet_node, tree, monkeypatch):
    for _ in range(3):
        tree.amd()
    answer = threading.Event()
    monkeypatch.setattr(Amd, "closeness", lambda *_: answer.wait())
    start(devlet_node, {"type": "gpu", "name": NAME})
    try:
        assert len(devlet_node.run_pod(limits={RESOURCE: 2}).device_nodes) == 5
    finally:
        answer.set()


def test_kernel_driver_that_loads_late_is_noticed_before_any_rescan(devlet_node, tree):
    address = tree.function("1002", "74a1", "120000")
    start(devlet_node, {"type": "gpu", "name": NAME})
    assert devlet_node.healthy(RESOURCE) == []
    tree.amd(address)
    assert devlet_node.wait_until(lambda: devlet_node.healthy(RESOURCE), devlet_node.driver.rescan_seconds / 3)


@pytest.mark.parametrize("rule", [{"pci": {"vendor": "1002"}}, {"path": "/dev/dri/renderD129"}])
def test_partitions_are_held_together_but_not_with_another_entrys_device(devlet_node, tree, rule):
    tree.amd(partitions=2)
    start(devlet_node, {"type": "gpu", "name": NAME}, {"type": "host", "name": "h.io", "resources": {"card": rule}})
    assert devlet_node.healthy("h.io/card")
    pods = [devlet_node.run_pod(limits={RESOURCE: 1}) for _ in range(2)]
    assert not devlet_node.healthy("h.io/card")
    for pod in pods:
        pod.delete()
    devlet_node.wait_until(lambda: devlet_node.healthy("h.io/card"))


async def test_gpu_is_withdrawn_while_another_entry_has_given_out_its_pci_function(node):
    tree = FakeGpus(node.path("/"))
    passed, other = tree.intel(), tree.intel()

    class Passthrough(Driver):
        name = "vm.example.com"

        def discover(self):
            yield Device("card", "card", occupies=[f"pci/{passed}"])

    await node.start_agent(entry_for(Gpus, name=NAME), entry_for(Passthrough))
    await node.run_pod(limits={"vm.example.com/card": 1})
    await node.until(lambda: node.healthy(RESOURCE) == [other])


def test_only_an_entry_that_can_match_nvidia_mounts_the_hosts_root(tmp_path):
    for rules, mounted in [(None, {"/"}), ({"a": Rule(vendor="amd")}, {"/dev", "/sys"})]:
        assert {mount.host_path for mount in driver_on(tmp_path, rules).manifests().mounts} == mounted


async def test_doctor_reports_a_missing_kernel_driver_but_not_what_is_left_out_on_purpose(node):
    tree = FakeGpus(node.path("/"))
    tree.intel()
    tree.npu()
    tree.bind(tree.function("1002", "74a1"), "vfio-pci")
    unbound = tree.function("1002", "74a1")
    equip(node)
    usable, problem = (each for each in await examine(node, entry_for(Gpus, name=NAME)) if each.check == "gpus")
    assert (usable.result, problem.result) == ("ok", "finding")
    assert unbound in problem.message
    assert "amdgpu" in problem.fix


def test_config_from_the_survey_offers_each_kind_under_its_own_name(devlet_node, tree):
    for partitions in (1, 1, 4):
        tree.amd(partitions=partitions)
    tree.amd(model="odd: [x] #\x1b")
    tree.npu()
    unbound = tree.function("8086", "56a0")
    *usable, problem = found = survey(driver_on(tree.root).host)
    assert unbound in problem.warning
    assert all(each.description.isprintable() for each in found)
    start(devlet_node, *yaml.safe_load(example_entry(found)))
    assert [len(devlet_node.healthy(f"{NAME}/{each.resource}")) for each in usable] == [2, 4, 1, 1]
    assert yaml.safe_load(example_entry([problem])) == [{"type": "gpu", "name": NAME}]


@pytest.mark.parametrize(("module", "named"), [(None, "not loaded"), ("535.1.2", "versions")])
def test_trouble_with_nvidias_driver_is_one_finding_and_hides_no_other_gpu(tmp_path, module, named):
    FakeGpus(tmp_path).amd()
    FakeNvml(tmp_path, gpus=1).load_module(module)
    usable, problem = driver_on(tmp_path).check_node()
    assert (usable.result, problem.result) == ("ok", "finding")
    assert named in problem.message
