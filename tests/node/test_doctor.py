"""The doctor against a real kubelet, containerd, scheduler and authorizer."""

import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dev import harness

TROUBLED = """
import devlet

class Troubled(devlet.Driver):
    name = {name!r}

    def discover(self):
        for resource in ("card", "chip", "sulky", "moody"):
            yield devlet.Device(resource, resource, attributes={{"model": "x1"}})
        yield devlet.Device("burnt", "burnt", fault="it is too hot")

    def prepare(self, allocation):
        if allocation.devices[0].id in ("sulky", "moody"):
            raise devlet.Rejected("it has no firmware")
"""


@pytest.fixture
def doctor(node):
    """Runs it on the node after the shell commands `first`, whose mounts nothing else sees."""

    def run(*arguments, first=":"):
        command = shlex.join([sys.executable, "-m", "devlet", "doctor", "-o", "json", *map(str, arguments)])
        printed = node.run("unshare", "--mount", "sh", "-ec", f"{first}; {command} && echo 0 || echo $?")
        report, _, status = printed.strip().rpartition("\n")
        checks = json.loads(report)["checks"]
        assert int(status) == any(each["result"] == "finding" for each in checks)
        return checks

    return run


def findings(checks):
    """By check, the text of all its findings."""
    found = {}
    for each in checks:
        if each["result"] == "finding":
            found[each["check"]] = f"{found.get(each['check'], '')}{each['message']} | {each['fix']}\n"
    return found


def test_sound_node_passes_every_check_and_a_rival_is_found(cluster, driver, mock_config, doctor, tmp_path):
    cluster.start_agent("--config", mock_config)
    cluster.wait_allocatable(f"{driver}/card", 2)
    checks = doctor("--config", mock_config)
    assert (len(checks), [each for each in checks if each["result"] != "ok"]) == (11, [])

    rival = {"resourceName": f"{driver}/card", "numberDevicesOnNode": 3}
    (tmp_path / "rival.yaml").write_text(yaml.safe_dump(rival))
    cluster.stop_agents()
    cluster.start_agent("--config", tmp_path / "rival.yaml")
    cluster.wait_allocatable(f"{driver}/card", 3)
    assert f"{driver}/card from another plugin" in findings(doctor("--config", mock_config))["rivals"]


def test_faults_planted_on_the_node_are_found(node, namespace, mock_config, doctor, tmp_path):
    state = node.logs.parent
    account = {"kind": "ServiceAccount", "name": "default", "namespace": namespace.name}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": namespace.name}
    rules = [
        {"apiGroups": [""], "resources": ["nodes", "nodes/status", "events"], "verbs": ["get", "patch", "create"]},
        {"apiGroups": ["resource.k8s.io"], "resources": ["*"], "verbs": ["get", "list", "watch", "create", "update"]},
        {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims/status"], "verbs": ["patch"]},
    ]
    namespace.apply(
        {"kind": "ClusterRole", "metadata": {"name": namespace.name}, "rules": rules},
        {"kind": "ClusterRoleBinding", "metadata": {"name": namespace.name}, "roleRef": role, "subjects": [account]},
    )
    kubeconfig = yaml.safe_load((state / "kubeconfig").read_text())
    kubeconfig["users"][0]["user"]["token"] = node.run(
        "kubectl", "create", "token", "default", "-n", namespace.name
    ).strip()
    (tmp_path / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    (tmp_path / "limit").write_text("1\n")
    mounts = (
        "mkdir -p /run/cdi; mount --bind -o ro /run/cdi /run/cdi; "
        f"mount --bind {tmp_path}/limit /proc/sys/fs/inotify/max_user_instances"
    )
    toml = state / "containerd.toml"
    text, times = toml.read_text(), toml.stat()
    toml.write_text(text.replace("enable_cdi = true", "enable_cdi = false"))
    try:
        flags = ["--kubeconfig", tmp_path / "kubeconfig", "--kubelet-dir", "/var/lib/k0s/kubelet"]
        found = findings(doctor("--config", mock_config, *flags, first=mounts))
    finally:
        toml.write_text(text)
        os.utime(toml, ns=(times.st_atime_ns, times.st_mtime_ns))

    assert list(found) == ["kubelet-dir", "cdi", "cdi-dir", "permissions", "inotify"]
    assert "--root-dir is /var/lib/kubelet" in found["kubelet-dir"]
    assert f'enable_cdi = true under [plugins."io.containerd.grpc.v1.cri"] in {toml}' in found["cdi"]
    assert "/var/run/cdi cannot be written: it is on a read-only file system" in found["cdi-dir"]
    assert '"resources": ["resourceslices"], "verbs": ["delete"]' in found["permissions"]
    assert "fs.inotify.max_user_instances" in found["inotify"]


@pytest.mark.slow
def test_each_cause_of_a_pod_without_its_device_is_found(cluster, node, namespace, driver, doctor, tmp_path):
    def claiming(name, test):
        cel = f"device.attributes['{driver}'].{test}"
        return harness.claim(name, driver, cel=cel), harness.pod(name, claims=[name])

    def limited(name, resource):
        return harness.pod(name, limits={f"{driver}/{resource}": 1})

    (tmp_path / "troubled.py").write_text(TROUBLED.format(name=driver))
    cluster.start_agent(f"{tmp_path}/troubled.py:Troubled")
    for resource in ("card", "moody"):
        cluster.wait_allocatable(f"{driver}/{resource}", 1)
    claim, holder = claiming("chip-holder", "resource == 'chip'")
    namespace.apply(claim, *claiming("unprepared", "resource == 'sulky'"), limited("refused", "moody"))
    namespace.run(holder, limited("card-holder", "card"))
    namespace.apply(
        *(harness.claim("no-class", "gone.example.com"), harness.pod("no-class", claims=["no-class"])),
        *claiming("no-match", "model == 'x9'"),
        *claiming("chip-waiter", "resource == 'chip'"),
        *claiming("burnt-claim", "resource == 'burnt'"),
        harness.pod("no-claim", claims=["gone"]),
        limited("no-resource", "crad"),
        limited("card-waiter", "card"),
        limited("burnt-limit", "burnt"),
    )
    namespace.wait_event("unprepared", "FailedPrepareDynamicResources")
    namespace.wait_phase("refused", "Failed")
    namespace.wait_for("the fault's event", lambda: f"burnt of {driver}" in str(cluster.api.find("Event", "default")))
    causes = {
        "no-class": ("class", "gone.example.com"),
        "no-claim": ("claim", f"no ResourceClaim {namespace.name}/gone"),
        "no-resource": ("resource", f"no node has the resource {driver}/crad"),
        "no-match": ("selector", "matches none"),
        "card-waiter": ("held", f"pod {namespace.name}/card-holder"),
        "chip-waiter": ("held", f"claim {namespace.name}/chip-holder (pod chip-holder)"),
        "burnt-claim": ("fault", "it is too hot"),
        "burnt-limit": ("fault", "it is too hot"),
        "unprepared": ("prepare", "it has no firmware"),
        "refused": ("admission", "it has no firmware"),
    }

    def why(pod):
        # With an empty host root it sees no agent, as on a workstation.
        return findings(doctor("--pod", f"{namespace.name}/{pod}", "--host-root", tmp_path))

    with ThreadPoolExecutor(3) as pool:
        answers = dict(zip(causes, pool.map(why, causes), strict=True))
    for pod, (check, text) in causes.items():
        found = answers[pod]
        assert (next(iter(found), None), text in found.get(check, "")) == (check, True), (pod, found)
    assert why("chip-holder") == {}


@pytest.mark.slow
def test_agents_pod_has_no_finding_and_says_what_it_cannot_see(cluster, image, namespace, mock_config):
    install = harness.Install(cluster, "doctor")
    try:
        install.apply_manifests("--config", mock_config)
        pod = install.wait_ready()["metadata"]["name"]
        checks = json.loads(install.kubectl("exec", pod, "--", "devlet", "doctor", "-o", "json"))["checks"]
    finally:
        install.remove()

    passed = {each["check"] for each in checks if each["result"] == "ok"}
    assert findings(checks) == {}
    assert passed >= {"kubelet-dir", "device-plugin-dir", "kubelet-version", "dra", "permissions", "rivals", "agent"}
    assert {each["check"] for each in checks if each["result"] != "ok"} >= {"cdi", "inotify"}
