"""An `exec` driver's parameters, hot-plug, metrics and misbehaving programs, on a real kubelet."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dev import harness
from tests.drivers.exec.conftest import script  # noqa: F401
from tests.drivers.exec.scripts import DAEMON, RECORD, discover_from

# ruff: noqa: F811

pytestmark = pytest.mark.slow

# Each `prepare` that must fail, and what its pod must be told. The key is the ID of its device.
MISBEHAVIOUR = {
    "hangs": (DAEMON + "sleep 100", "timeoutSeconds"),
    "floods": (DAEMON + "yes", "standard output"),
    "chats": ("touch alive; echo flashed", "not JSON"),
    "forks": (DAEMON, "left processes"),
}


def claim_pod(namespace, driver, name, id, **options):
    namespace.apply(harness.claim(name, driver, cel=f"device.attributes['{driver}'].id == '{id}'", **options))
    return harness.pod(name, claims=[name])


def test_parameters_are_checked_and_reach_the_program_only_as_input(cluster, namespace, driver, script):
    schema = {"properties": {"label": {"maxLength": 40}}, "additionalProperties": False}
    config = script.write(name=driver, parameters=schema, prepare=f'{RECORD}; (env; echo "$0 $*") > prepare.env')
    cluster.start_agent("--config", config)
    text = "$(touch expanded); `touch expanded`"

    namespace.apply(claim_pod(namespace, driver, "refused", "a", parameters={"speed": 4}))
    namespace.run(claim_pod(namespace, driver, "accepted", "b", parameters={"label": text}))

    assert "speed" in namespace.wait_event("refused", "FailedPrepareDynamicResources")
    assert [each["params"] for each in script.inputs("prepare")] == [{"label": text}]
    assert "expanded" not in (script.folder / "prepare.env").read_text()
    assert not (script.folder / "expanded").exists()


@pytest.mark.parametrize("trigger", ["watchPaths", "watchSubsystems", "monitor"])
def test_device_that_comes_and_goes_is_noticed_without_a_rescan(cluster, node, namespace, driver, script, trigger):
    folder = f"/dev/{namespace.name}"
    node.run("mkdir", folder)
    pattern, plug, unplug = f"{folder}/*", f"touch {folder}/fpga0", f"rm {folder}/fpga0"
    if trigger == "watchPaths":
        keys = {"watchPaths": [folder]}
    elif trigger == "watchSubsystems":
        keys = {"watchSubsystems": ["net"]}
        pattern, unplug = "/sys/class/net/fpga*", "ip link delete fpga0"
        plug = "ip link add fpga0 type veth peer name far-end"
    else:
        node.run("mkfifo", changes := f"{folder}/.changes")
        keys = {"monitor": True, "on_monitor": f"cat <> {changes}"}
        plug, unplug = (f"{command}; echo changed > {changes}" for command in (plug, unplug))
    config = script.write(discover_from(pattern), name=driver, resources=["board"], rescanSeconds=3600, **keys)
    cluster.start_agent("--config", config)

    node.run("sh", "-ec", plug)
    try:
        cluster.wait_allocatable(f"{driver}/board", 1)
        namespace.run(claim_pod(namespace, driver, "user", "fpga0"))
        namespace.delete("user")
        namespace.wait_for("the device to be free", lambda: cluster.devices(driver))
        cluster.wait_allocatable(f"{driver}/board", 1)
    finally:
        node.run("sh", "-ec", unplug)

    cluster.wait_allocatable(f"{driver}/board", 0)
    namespace.wait_for("the device to be withdrawn", lambda: not cluster.devices(driver))


@pytest.mark.parametrize("id", MISBEHAVIOUR)
def test_misbehaving_prepare_is_explained_on_its_pod_and_harms_no_other_device(cluster, namespace, driver, script, id):
    body, cause = MISBEHAVIOUR[id]
    prepare = f'[ "$DEVLET_DEVICES" != good ] || exit 0; rm -f up; {body}'
    config = script.write(discover_from("boards/*"), prepare, name=driver, timeoutSeconds={"prepare": 3})
    (script.folder / "boards").mkdir()
    for name in (id, "good"):
        (script.folder / "boards" / name).touch()
    agent = cluster.start_agent("--config", config)

    namespace.apply(claim_pod(namespace, driver, "unlucky", id))
    namespace.wait_for("the hook to run", (script.folder / "alive").exists)
    cluster.wait_allocatable(f"{driver}/board", 1)
    namespace.run(harness.pod("other", limits={f"{driver}/board": 1}))

    assert cause in namespace.wait_event("unlucky", "FailedPrepareDynamicResources")
    namespace.delete("unlucky")
    assert [device["id"] for each in script.inputs("release") for device in each["devices"]] == [id]
    assert not script.has_live_process()
    assert (agent.readiness()[0], "Traceback" in agent.log) == (True, False)


def test_metrics_name_the_pod_and_a_hung_hook_does_not_hold_up_the_others(cluster, node, namespace, driver, config):
    def entry(name, metrics):
        hooks = f"""case $1 in discover) echo '[{{"id": "a", "resource": "board"}}]';; metrics) {metrics};; esac"""
        return {"type": "exec", "name": name, "command": ["sh", "-c", hooks, "sh"], "metrics": True, "podMetrics": True}

    hung = f"hung.{driver}"
    entries = entry(driver, """echo '{"a": {"power_watts": 7.5}}'"""), entry(hung, "sleep 100")
    agent = cluster.start_agent("--config", config(*entries))
    namespace.run(claim_pod(namespace, driver, "user", "a"))

    def scrape_with_the_pod():
        families = text_string_to_metric_families(node.http_get(agent.port, "/metrics")[1])
        samples = {family.name: family.samples for family in families}
        return any(each.labels["pod_name"] for each in samples.get("devlet_driver_power_watts", ())) and samples

    samples = namespace.wait_for("the metric to name the pod", scrape_with_the_pod)
    [power] = samples["devlet_driver_power_watts"]
    pod = {"pod_namespace": namespace.name, "pod_name": "user"}
    assert (power.value, power.labels) == (7.5, {"driver": driver, "resource": "board", "device": "a", **pod})
    complete = {each.labels["driver"]: each.value for each in samples["devlet_device_metrics_complete"]}
    assert complete == {driver: 1, hung: 0}
