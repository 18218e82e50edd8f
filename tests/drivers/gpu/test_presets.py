"""The names, IDs and claims of the makers' own plugins, on a simulated node."""

import pytest
import yaml

from dev.harness.fake_gpus import FakeGpus
from dev.harness.fake_nvml import FakeNvml
from dev.harness.fake_nvml.mig import A100, FakeMig
from devlet.core.params import ParamsSchema
from devlet.drivers.gpu.driver import Gpus
from devlet.drivers.gpu.nvidia import library
from devlet.model.errors import Rejected
from devlet.sim import PodFailure
from tests.config.conftest import assert_names, load, refusal, write  # noqa: F401
from tests.drivers.gpu.test_formats import output_of

# ruff: noqa: F811
DRIVER = "gpu.nvidia.com"


@pytest.fixture(autouse=True)
def _short_waits_for_events(monkeypatch):
    monkeypatch.setattr(library, "YIELD_SECONDS", 0.05)


def entry(keys):
    return f"drivers: [{{type: gpu, {keys}}}]"


@pytest.fixture
def offered(node, load):
    """Starts the agent with a config, and checks the IDs that the kubelet has for each resource."""

    async def offered(text, expected):
        await node.start_agent(*load(text))
        await node.until(lambda: all(map(node.healthy, expected)))
        assert {name: set(node.healthy(name)) for name in expected} == expected

    return offered


@pytest.fixture
def nvidia(node):
    """The UUIDs of a whole H100, of an A100 in MIG mode, and of two MIG devices of the A100."""
    fake = FakeNvml(node.path("/"))
    whole, mig = fake.add_gpu(minor=3), FakeMig(fake.add_gpu(minor=1, **A100))
    ids = mig.create(20, 6), mig.create(9, 0)
    for path in (path for id in ids for path in mig.nodes(id)):
        fake.add_node(path.removeprefix("/dev/"))
    return whole.uuid, mig.gpu.uuid, *map(mig.uuid, ids)


@pytest.mark.parametrize("strategy", ["none", "single", "mixed"])
async def test_mig_strategies_give_nvidias_ids(offered, nvidia, strategy):
    whole, parent, small, large = nvidia
    expected = {
        "none": {"nvidia.com/gpu": {whole, parent}},
        "single": {"nvidia.com/gpu": {whole, small, large}},
        "mixed": {"nvidia.com/gpu": {whole}, "nvidia.com/mig-1g.5gb.me": {small}, "nvidia.com/mig-3g.20gb": {large}},
    }
    await offered(f"flags: {{migStrategy: {strategy}}}", expected[strategy])


async def test_time_slicing_shares_and_renames_only_the_listed_resources(node, offered, nvidia):
    whole, _, small, large = nvidia
    text = """
        flags: {migStrategy: mixed}
        sharing:
          timeSlicing:
            renameByDefault: true
            failRequestsGreaterThanOne: true
            resources: [{name: nvidia.com/mig-3g.20gb, replicas: 3}]
    """
    shared = "nvidia.com/mig-3g.20gb.shared"
    slots = {f"{large}::{n}" for n in range(3)}
    await offered(text, {"nvidia.com/gpu": {whole}, "nvidia.com/mig-1g.5gb.me": {small}, shared: slots})
    with pytest.raises(PodFailure, match="only 1 share"):
        await node.run_pod(limits={shared: 2})
    await node.run_pod(limits={shared: 1})


async def test_rule_can_name_a_model_and_the_rest_keep_the_plugins_names(offered, nvidia):
    whole, _, _, large = nvidia
    expected = {"nvidia.com/h100": {whole}, "nvidia.com/mig-3g.20gb": {large}}
    await offered(entry("preset: nvidia, resources: {h100: {model: '*H100*'}}"), expected)


async def test_slices_have_nvidias_names_attributes_and_capacities(node, load, nvidia):
    whole, parent, _, large = nvidia
    await node.start_agent(*load(entry("preset: nvidia")))
    devices = await node.until(lambda: node.published(DRIVER))
    assert devices.keys() == {"gpu-3", "gpu-1-mig-1g5gb-me-20-6", "gpu-1-mig-3g20gb-9-0"}
    common = {"driverVersion": {"version": "580.159.4"}, "cudaDriverVersion": {"version": "13.0.0"}}
    of_gpu = {
        "type": {"string": "gpu"},
        "uuid": {"string": whole},
        "productName": {"string": "NVIDIA H100 80GB HBM3"},
        "brand": {"string": "Nvidia"},
        "architecture": {"string": "Hopper"},
        "cudaComputeCapability": {"version": "9.0.0"},
    }
    of_mig = {
        "type": {"string": "mig"},
        "uuid": {"string": large},
        "parentUUID": {"string": parent},
        "profile": {"string": "3g.20gb"},
        "productName": {"string": A100["name"]},
    }
    for name, expected in (("gpu-3", common | of_gpu), ("gpu-1-mig-3g20gb-9-0", common | of_mig)):
        assert {key: devices[name]["attributes"].get(key) for key in expected} == expected
    assert devices["gpu-3"]["capacity"] == {"memory": {"value": "80Gi"}}
    engines = {"multiprocessors", "copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines"}
    slices = {f"memorySlice{n}" for n in range(4)}
    assert devices["gpu-1-mig-3g20gb-9-0"]["capacity"].keys() == {"memory", *engines, *slices}


async def test_partition_made_on_demand_has_nvidias_name_and_no_uuid(make_node, load):
    node = await make_node("1.34.3", gates=True)
    FakeMig(FakeNvml(node.path("/"), gpus=1).gpus[0])
    await node.start_agent(*load(entry("preset: nvidia, nvidia: {mig: on-demand}")))
    await node.until(lambda: len(node.healthy("nvidia.com/mig-3g.40gb")) == 2 and node.published(DRIVER))
    devices = node.published(DRIVER)
    assert "uuid" in devices["gpu-0"]["attributes"]
    assert "uuid" not in devices["gpu-0-mig-1g10gb-19-0"]["attributes"]


@pytest.mark.parametrize(("preset", "resource"), [("amd", "amd.com/gpu"), ("amd-mixed", "amd.com/dpx_nps1")])
async def test_amds_ids_and_names(node, offered, preset, resource):
    fake = FakeGpus(node.path("/"))
    split, _ = fake.amd(partitions=2), fake.intel()
    await offered(entry(f"preset: {preset}"), {resource: {split, "amdgpu_xcp_0"}})


async def test_intels_ids_and_names(node, offered):
    fake = FakeGpus(node.path("/"))
    fake.intel(), fake.intel(driver="xe"), fake.npu(), fake.amd()
    text = "drivers: [{type: gpu, preset: intel, resources: {xe: {shares: 2}}}, {type: gpu, preset: intel-npu}]"
    expected = {
        "gpu.intel.com/i915": {"card0-0"},
        "gpu.intel.com/xe": {"card1-0", "card1-1"},
        "npu.intel.com/accel": {"accel0-0"},
    }
    await offered(text, expected)
    await node.run_pod(limits=dict.fromkeys(expected, 1))


def test_nvidias_classes_are_written_only_under_its_drivers_name(load):
    def classes(keys):
        load(entry(keys))
        objects = yaml.safe_load_all(output_of("manifests", "--image=i"))
        found = (each for each in objects if each["kind"] == "DeviceClass")
        return {each["metadata"]["name"]: each["spec"]["selectors"][0]["cel"]["expression"] for each in found}

    selector = f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].type == '
    assert classes("preset: nvidia") == {DRIVER: f'{selector}"gpu"', "mig.nvidia.com": f'{selector}"mig"'}
    assert classes("preset: nvidia, name: a.io").keys() == {"a.io"}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ("preset: nvidia-single, nvidia: {mig: on-demand}", ["preset"]),
        ("preset: amd, resources: {a: {vendor: intel}}", ["resources.a", "intel"]),
        ("preset: rocm", ["rocm", "amd"]),
        ("nvidia: {mig: ignore}", ["name"]),
    ],
)
def test_entry_that_cannot_work_is_refused(refusal, keys, named):
    assert_names(refusal(entry(keys)), "devlet.yaml:1", named)


def merged(kind, **keys):
    return ParamsSchema(Gpus).merge([], [{"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **keys}])


@pytest.mark.parametrize("kind", ["GpuConfig", "MigDeviceConfig"])
def test_opaque_config_may_ask_for_time_slicing_but_not_mps(kind):
    assert merged(kind)["sharing"] is None
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
    assert merged(kind, sharing=sharing)["sharing"].items() >= sharing.items()
    with pytest.raises(Rejected, match="MPS"):
        merged(kind, sharing={"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 50}})


def test_config_for_passthrough_is_refused_by_its_kind():
    with pytest.raises(Rejected, match="VfioDeviceConfig"):
        merged("VfioDeviceConfig", iommu={"backendPolicy": "LegacyOnly"})
