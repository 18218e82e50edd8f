"""Life with one install of the built-in drivers: hardware that comes later, an edit, and an update."""

import itertools
import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dev import harness

MOCK, HOST, VOLUMES = (f"{kind}.running.example.com" for kind in ("mock", "host", "volumes"))
# Cards are asked for by limit and chips by claim, so that the two APIs never want the same device.
CONFIG = f"""
drivers:
  - type: host
    name: {HOST}
    resources:
      stick: {{path: /dev/late-stick*, shares: 2}}
      closed: {{path: /dev/late-closed*, containerPath: /dev/closed, mode: 0666}}
  - type: volumes
    name: {VOLUMES}
    allowedNamespaces: {{vol-*: [test-*]}}
  - type: mock
    name: {MOCK}
    resources:
      card: {{count: 64}}
      chip: {{count: 64}}
"""
AT_ONCE = 3
LINK = "/dev/disk/by-id/virtio-vol-late1"


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("install") / "devlet.yaml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def install(cluster, image, config_file):
    install = harness.Install(cluster, "running")
    try:
        install.apply_manifests("--config", config_file)
        install.wait_ready()
        yield install
    finally:
        install.remove()


@pytest.fixture(autouse=True)
def show_the_agent_on_failure(install):
    yield
    print(install.describe())


@pytest.fixture
def plug(node):
    def plug(kind, major, minor):
        node.run("mknod", "/dev/late-stick0" if kind == "c" else "/dev/late-disk", kind, str(major), str(minor))

    yield plug
    node.run("rm", "-f", LINK, "/dev/late-stick0", "/dev/late-disk")


@pytest.mark.slow
def test_host_device_that_is_plugged_in_later_reaches_pods_and_shows_in_status(cluster, install, plug, namespace):
    plug("c", 1, 5)  # as /dev/zero
    cluster.wait_allocatable(f"{HOST}/stick", 2)
    namespace.apply(harness.claim("stick", f"stick.{HOST}"))
    namespace.run(harness.pod("by-claim", claims=["stick"]))
    namespace.run(harness.pod("by-limit", limits={f"{HOST}/stick": 1}))

    for pod in namespace.pods():
        assert namespace.exec(pod, "head -c 2 /dev/late-stick0 | od -An -tx1") == "00 00"
    status = json.loads(install.kubectl("exec", f"daemonset/{install.name}", "--", "devlet", "status", "-o", "json"))
    assert {each["name"]: each["problems"] for each in status["drivers"]} == {HOST: [], VOLUMES: [], MOCK: []}
    [stick] = next(each["devices"] for each in status["drivers"] if each["name"] == HOST)
    assert sorted(holder["api"] for holder in stick["holders"]) == ["device-plugin", "dra"]


@pytest.mark.slow
def test_volume_that_is_attached_later_reaches_a_pod_through_each_api(cluster, node, install, loop, plug, namespace):
    number = os.stat(loop[0]).st_rdev
    plug("b", os.major(number), os.minor(number))
    node.path(LINK).parent.mkdir(parents=True, exist_ok=True)
    node.path(LINK).symlink_to("../../late-disk")
    namespace.apply(harness.claim("disk", VOLUMES))

    asks = {"by-limit": {"limits": {f"{VOLUMES}/vol-late1": 1}}, "by-claim": {"claims": ["disk"]}}
    for sector, (name, ask) in enumerate(asks.items()):
        cluster.wait_allocatable(f"{VOLUMES}/vol-late1", 1)
        write = f"test -b {LINK} && printf {name} | dd of={LINK} bs=512 seek={sector} conv=notrunc,fsync"
        namespace.apply(harness.pod(name, script=write, **ask))
        namespace.wait_phase(name, "Succeeded")
        namespace.delete(name)

    with loop[1].open("rb") as disk:
        assert [disk.read(512).rstrip(b"\0") for _ in asks] == [b"by-limit", b"by-claim"]


@pytest.mark.slow
def test_sample_pods_get_their_devices_at_the_restricted_pod_security_level(cluster, install, config_file, namespace):
    command = install.manifests_command("--config", config_file, "--samples")
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    samples = yaml.safe_load_all(printed.replace("busybox:1.37", harness.IMAGE))

    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace.apply({"kind": "Namespace", "metadata": {"name": namespace.name, "labels": restricted}})
    with pytest.raises(harness.ApiError, match="PodSecurity"):
        namespace.apply(harness.pod("as-root"))

    namespace.apply(*(each for each in samples if "-mock-" in each["metadata"]["name"]))

    got = set()
    for pod in namespace.pods():
        namespace.wait_phase(pod, "Running")
        listed = namespace.wait_for("its variables", lambda pod=pod: re.findall(r"MOCK_(\w+)=", namespace.logs(pod)))
        got.add((pod.partition("-")[0], *listed))
    assert got >= {(api, resource) for api in ("limit", "claim") for resource in ("CARD", "CHIP")}


@pytest.mark.slow
def test_agent_in_a_pod_can_apply_a_mode(cluster, node, install, namespace):
    node.run("mknod", "-m", "600", "/dev/late-closed0", "c", "1", "7")
    cluster.wait_allocatable(f"{HOST}/closed", 1)

    namespace.run(harness.pod("user", limits={f"{HOST}/closed": 1}, securityContext={"runAsUser": 1000}))

    assert namespace.exec("user", ": <>/dev/closed; stat -c '%a %T' /dev/closed") == "666 7"
    node.run("rm", "/dev/late-closed0")


@pytest.mark.slow
def test_edit_of_the_configmap_adds_a_resource_without_a_restart(cluster, install, config_file, namespace):
    def container():
        return install.wait_ready()["status"]["containerStatuses"][0]["containerID"]

    before = container()
    config_file.write_text(CONFIG + "      added: {count: 1}\n")

    install.apply_manifests("--config", config_file)
    # Any change to the pod has the kubelet refresh its volumes now, instead of within a minute or so.
    install.kubectl("annotate", "pod", "--all", "edited=yes")

    harness.wait_for("the resource", lambda: cluster.allocatable(f"{MOCK}/added"), timeout=120)
    namespace.apply(harness.claim("added", f"added.{MOCK}"))
    namespace.run(harness.pod("user", claims=["added"]))
    assert namespace.env("user")["MOCK_ADDED"] == "added-0"
    assert container() == before


@pytest.mark.slow
def test_rolling_update_disturbs_no_running_pod_and_no_claim(cluster, install, namespace):
    def pod(name, api, **spec):
        if api == "limit":
            return harness.pod(name, limits={f"{MOCK}/card": 1}, **spec)
        namespace.apply(harness.claim(name, f"chip.{MOCK}"))
        return harness.pod(name, claims=[name], **spec)

    def held():
        return {api: (namespace.container(api)["state"], namespace.exec(api, "ls /dev/mock")) for api in ended}

    def come_and_go(api):
        def end(name):
            found = namespace.get("Pod", name)
            return found["status"] if found["status"]["phase"] in ("Succeeded", "Failed") else None

        while not updated.is_set():
            name = f"{api}-{next(numbers)}"
            namespace.apply(pod(name, api, script="test -c /dev/mock/$MOCK_CARD$MOCK_CHIP"))
            ended[api].append(namespace.wait_for(f"pod {name} to end", lambda name=name: end(name)))

    def wait_for_more_pods():
        for api, statuses in ended.items():
            seen = len(statuses) + AT_ONCE  # these are on their way already
            namespace.wait_for(
                f"a new pod by {api} to succeed",
                lambda statuses=statuses, seen=seen: any(each["phase"] == "Succeeded" for each in statuses[seen:]),
            )

    ended, updated, numbers = {"limit": [], "claim": []}, threading.Event(), itertools.count()
    old = install.wait_updatable()["metadata"]["uid"]
    namespace.run(*(pod(api, api) for api in ended))
    before, slices = held(), {each["metadata"]["uid"] for each in cluster.slices(MOCK)}

    with ThreadPoolExecutor(len(ended) * AT_ONCE) as pool:
        traffic = [pool.submit(come_and_go, api) for api in ended for _ in range(AT_ONCE)]
        try:
            wait_for_more_pods()
            install.kubectl("rollout", "restart", f"daemonset/{install.name}")
            harness.wait_for("the update", lambda: install.wait_ready()["metadata"]["uid"] != old, timeout=120)
            wait_for_more_pods()
        finally:
            updated.set()
    for each in traffic:
        each.result()

    assert held() == before
    assert {each["metadata"]["uid"] for each in cluster.slices(MOCK)} == slices
    assert [status for statuses in ended.values() for status in statuses if status["phase"] != "Succeeded"] == []
    assert "FailedPrepare" not in namespace.describe()
