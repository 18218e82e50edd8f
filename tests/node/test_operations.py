"""The life of an installation on two nodes, with the config and the commands of docs/operations.md."""

import json
import re
import shlex
import sys

import pytest

from dev import harness
from dev.harness.image import CHECKOUT
from tests.node.test_host_driver import FULL, ZERO, make_node

pytestmark = [pytest.mark.slow, pytest.mark.cluster(NODES="2")]

DRIVER = "home.example.com"
# The harness keeps an installation in the namespace of its own name.
PAGE = (CHECKOUT / "docs/operations.md").read_text().replace("devlet-system", "devlet").replace("worker-1", "node-1")
CONFIG = re.search("```yaml\n(.*?)```", PAGE, re.DOTALL)[1].replace("evictAfterSeconds: 120", "evictAfterSeconds: 2")
STEPS = {
    section.partition("\n")[0]: found[1].splitlines()
    for section in PAGE.split("\n## ")
    if (found := re.search("```sh\n(.*?)```", section, re.DOTALL))
}
INSTALL = "Install, upgrade or change the config"


@pytest.fixture
def shell(node, tmp_path):
    (tmp_path / "devlet.yaml").write_text(CONFIG)
    for name, function in {"devlet": "main", "kubectl-devlet": "kubectl_plugin"}.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\nfrom devlet.cli import {function}\n{function}()\n")
        (tmp_path / name).chmod(0o755)

    def run(*lines, image=harness.AGENT_IMAGE):
        script = "\n".join(lines).replace("registry.example.com/devlet:0.1.0", f"{image} --namespace devlet")
        set_up = f"cd {shlex.quote(str(tmp_path))}; export PATH=$PWD:$PATH DEVLET_AGENT_NAMESPACE=devlet"
        printed = node.run("bash", "-ec", f"{set_up}\n{script}", timeout=240)
        print(script, printed, sep="\n")
        return printed

    return run


def deployment(name, **asks):
    pod = harness.pod(name, **asks, restartPolicy="Always", securityContext={"runAsUser": 1000})
    labels = {"app": name}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod["spec"]}}
    return {"kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


@pytest.mark.timeout(900, func_only=True)
def test_from_install_to_uninstall(cluster, image, namespace, shell):
    first, second = cluster.nodes
    install, home = harness.Install(cluster, "devlet"), harness.Namespace(cluster, "home")
    nodes = {"/dev/ttyACM0": ZERO, "/dev/ttyUSB0": FULL}

    def workloads():
        return {pod["metadata"]["labels"]["app"]: pod for pod in cluster.api.find("Pod", "home")}

    def places():
        pods = cluster.api.find("Pod", "home")
        return sorted(
            (pod["metadata"]["labels"]["app"], pod["spec"].get("nodeName", ""))
            for pod in pods
            if pod["status"]["phase"] == "Running"
        )

    def devices(*flags):
        found = json.loads(shell(f"kubectl devlet status -o json {shlex.join(flags)} || true"))["devices"]
        return {(each["node"], each["id"]): each["state"] for each in found}

    def wait_for(what, condition):
        harness.wait_for(what, condition, timeout=120, explain=install.describe)

    def assert_devices_open():
        for app, pod in workloads().items():
            assert home.exec(pod["metadata"]["name"], f"head -c1 /dev/{app} | wc -c") == "1"

    # Install. One workload has a claim, the other has a limit, and neither is root.
    harness.load_bad_image(cluster.nodes, image)
    for path, number in nodes.items():
        make_node(first.path(path), number)
    shell(*STEPS[INSTALL])
    home.apply(harness.claim_template("stick", f"zigbee.{DRIVER}"))
    home.apply(deployment("zigbee", templates=["stick"]), deployment("meter", limits={f"{DRIVER}/meter": 1}))
    on_first = [("meter", first.name), ("zigbee", first.name)]
    wait_for("the workloads", lambda: places() == on_first)
    assert_devices_open()
    wait_for("both pods in the view", lambda: shell(*STEPS["See every device"]).count("home/") == 2)
    agents, holders = install.wait_rolled_out(), uids(workloads().values())

    # A bad image stops at one node.
    shell(*STEPS[INSTALL][:2], image=harness.BAD_IMAGE)
    bad = install.wait_rollout_stopped(agents)
    wait_for("the event", lambda: install.node_events("TakeoverFailed"))
    assert uids(install.pods()) == uids([*agents, bad])
    assert "this release is broken" in shell(*STEPS["Undo a bad image"])
    assert uids(install.wait_rolled_out()) == uids(agents)
    shell(*STEPS[INSTALL])

    # A bad config is survived, also by new agents.
    install.edit_config_map(CONFIG.replace("resources:", "resourcse:"))
    wait_for("each node's event", lambda: len(install.node_events("ConfigRejected")) >= 2)
    install.kubectl("delete", "pod", "--all")
    assert all("last good config" in install.log(pod) for pod in install.wait_rolled_out())
    assert "resourcse" in shell(*STEPS["Undo a bad config"])
    install.kubectl("annotate", "pod", "--all", "--overwrite", "edited=again")  # The kubelets deliver it at once.
    wait_for("the good config", lambda: len(install.node_events("ConfigApplied")) >= 2)
    wait_for("the view", lambda: list(devices().values()) == ["held", "held"])

    # A cordon leaves the holder alone, as everything so far has.
    shell(*STEPS["Cordon a device"])
    assert list(devices("--state=cordoned")) == [(first.name, "ttyUSB0")]
    assert uids(workloads().values()) == holders
    assert_devices_open()

    # A drain evicts that holder only, and its replacement waits for the uncordon.
    shell(*STEPS["Drain a device"])
    wait_for("the evicted pod's end", lambda: places() == [("zigbee", first.name)])
    assert devices()[first.name, "ttyUSB0"] == "cordoned"
    shell(*STEPS["Put a device back in service"])
    wait_for("the replacement", lambda: places() == on_first)

    # Another namespace is refused through both APIs.
    for asking in (harness.pod("guest", limits={f"{DRIVER}/zigbee": 1}), harness.claim("guest", f"zigbee.{DRIVER}")):
        with pytest.raises(harness.ApiError, match="may not use"):
            namespace.apply(asking)

    # The workloads follow their devices to the other node.
    for path, number in nodes.items():
        first.path(path).unlink()
        make_node(second.path(path), number)
    wait_for("the move", lambda: places() == [("meter", second.name), ("zigbee", second.name)])
    wait_for("the old pods' end", lambda: len(home.pods()) == 2)
    assert_devices_open()

    # Uninstall.
    for name in ("meter", "zigbee"):
        cluster.api.delete("Deployment", name, "home")
    wait_for("the release", lambda: not home.pods() and not devices("--state=held"))
    shell(*STEPS["Uninstall"])
    assert cluster.api.get("Namespace", "devlet") is None
    assert cluster.api.get("DeviceClass", f"meter.{DRIVER}") is None
    cluster.wait_allocatable(f"{DRIVER}/meter", 0, second)
