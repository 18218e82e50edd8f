"""NVIDIA GPUs on the real node, with the fake library as the driver."""

import json
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dev import harness
from dev.harness.fake_nvml import RESET, FakeNvml
from dev.harness.fake_nvml.mig import FakeMig

RULES = {
    "mig": {"profile": "1g.*"},
    "shared": {"model": "*L4", "shares": 2},
    "whole": {"profile": "none"},
}


@pytest.fixture
def nvidia(node, tmp_path):
    """GPUs 0 to 2 are H100s, 3 is an L4, and 4 has two MIG devices."""
    fake = FakeNvml(tmp_path / "driver", gpus=3)
    fake.add_gpu(name="NVIDIA L4", memory=24 << 30)
    mig = FakeMig(fake.add_gpu())
    capabilities = [mig.nodes(mig.create(19, start)) for start in (0, 1)]
    with fake.nodes_on(node, *(path for each in capabilities for path in each)):
        yield fake, capabilities


@pytest.fixture
def gpu_config(nvidia, driver, config):
    return config({"type": "gpu", "name": driver, "resources": RULES, "nvidia": {"driverRoot": str(nvidia[0].root)}})


def test_pods_get_every_kind_through_both_apis_and_avoid_a_faulty_gpu(cluster, namespace, driver, nvidia, gpu_config):
    fake, capabilities = nvidia

    def pod(kind, api, name=None):
        name = name or f"{kind}-{api}"
        if api == "limit":
            return harness.pod(name, limits={f"{driver}/{kind}": 1})
        namespace.apply(harness.claim(name, driver, cel=f"device.attributes['{driver}'].resource == '{kind}'"))
        return harness.pod(name, claims=[name])

    def nodes(name):
        script = "test -s /usr/lib/libnvidia-ml.so.1; test -c /dev/nvidiactl; find /dev -type c -name 'nvidia*[0-9]'"
        return set(namespace.exec(name, script).split())

    def wait_offered(count):
        def published():
            return sum(each["attributes"]["resource"]["string"] == "whole" for each in cluster.devices(driver).values())

        namespace.wait_for(f"{count} whole GPUs for claims", lambda: published() == count)

    agent = cluster.start_agent("--config", gpu_config)
    namespace.apply(harness.device_class(driver))
    for kind, count in {"whole": 3, "shared": 2, "mig": 2}.items():
        cluster.wait_allocatable(f"{driver}/{kind}", count)

    # The two APIs do not know each other's choices, so the claims wait until the limits' devices are off offer.
    namespace.run(*(pod(kind, "limit") for kind in RULES))
    wait_offered(2)
    namespace.run(*(pod(kind, "claim") for kind in RULES))
    got = {name: nodes(name) for name in namespace.pods()}
    assert got["shared-limit"] == got["shared-claim"] == {"/dev/nvidia3"}
    parts = [{"/dev/nvidia4", *each} for each in capabilities]
    assert [got["mig-limit"], got["mig-claim"]] in (parts, parts[::-1])
    whole = {f"/dev/nvidia{gpu.minor}": gpu for gpu in fake.gpus[:3]}
    [by_limit], [by_claim] = got["whole-limit"], got["whole-claim"]
    [unused] = whole.keys() - {by_limit, by_claim}
    assert namespace.env("whole-limit")["NVIDIA_VISIBLE_DEVICES"] == "void"

    # The scheduler takes the first free GPU, so without the fault the next claim would get the same one again.
    whole[unused].xid(13)
    whole[by_claim].xid(79, recovery=RESET)
    namespace.delete("whole-claim")
    wait_offered(1)
    agent.kill()
    agent.start()
    namespace.run(pod("whole", "claim", "after-xid"))
    assert nodes("after-xid") == {unused}

    whole[by_claim].reset()
    whole[by_claim].xid(154)  # The driver announces that the recovery action has changed.
    wait_offered(2)


@pytest.mark.slow
def test_held_gpus_metric_names_its_pod(cluster, namespace, driver, nvidia, config):
    fake, _ = nvidia
    fake.gpus[3].set(milliwatts=70_500)
    entry = {"type": "gpu", "name": driver, "resources": {"l4": {"model": "*L4"}}, "podMetrics": True}
    agent = cluster.start_agent("--config", config(entry | {"nvidia": {"driverRoot": str(fake.root)}}))
    cluster.wait_allocatable(f"{driver}/l4", 1)
    namespace.run(harness.pod("trainer", limits={f"{driver}/l4": 1}))

    def power():
        families = text_string_to_metric_families(cluster.node.http_get(agent.port, "/metrics")[1])
        return [(s.labels, s.value) for f in families if f.name == "devlet_driver_gpu_power_watts" for s in f.samples]

    labels = {"driver": driver, "resource": "l4", "device": fake.gpus[3].uuid}
    expected = [(labels | {"pod_namespace": namespace.name, "pod_name": "trainer"}, 70.5)]
    namespace.wait_for("the GPU's power, with its pod", lambda: power() == expected)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_devlet_check_passes(node, gpu_config):
    # It runs on the node because only there can the test make NVIDIA's device nodes.
    command = [sys.executable, "-m", "devlet", "check", "--on-node", "--output=json", f"--config={gpu_config}"]
    results = {rule["name"]: rule["result"] for rule in json.loads(node.run(*command, timeout=360))["rules"]}
    assert "failed" not in results.values()
    for rule in ("valid-allocation", "valid-cdi", "cdi-back-after-reboot", "release-hook-repeats", "stable-ids"):
        assert results[rule] == "passed"
