"""Compute domains on two real kubelets, installed from the manifests."""

import base64
import json
import os
import sys
import time

import pytest

from dev import harness
from dev.harness.objects import IDLE
from dev.harness.setups import settings_of
from devlet.drivers.computedomain.names import Names
from devlet.drivers.computedomain.settings import Settings

SETUPS_GATES = settings_of(os.environ.get("SETUP") or "1.34.3")["GATES"]
# Or each further kill of a container would double the 10 s that the kubelet waits before it starts it again.
pytestmark = pytest.mark.cluster(
    NODES="2",
    GATES=f"KubeletCrashLoopBackOffMax=true,{SETUPS_GATES}".rstrip(","),
    KUBELET_CONFIG="crashLoopBackOff: {maxContainerRestartPeriod: 1s}",
)

DRIVER, UNRELATED, HOME = "domain.example.com", "gpu.example.com", "domains"
NAMES = Names(DRIVER)
CONTROLLER, DAEMON = NAMES.program("controller"), NAMES.program("daemon")
CONFIG = f"""
drivers:
  - {{type: compute-domain, name: {DRIVER}}}
  - {{type: mock, name: {UNRELATED}, api: dra, resources: {{gpu: {{}}}}}}
"""
SERVE_OWN_NAME = f"mkdir /www; hostname >/www/index.html; httpd -p 8000 -h /www; {IDLE}"
ASK_EACH_PEER = (
    'while read rank _ address; do echo "$rank $(wget -qO- http://$address:8000)"; done <$COMPUTE_DOMAIN_PEERS'
)
# What a daemon does to reach a peer. It prints whether the peer answered with its own proof.
DIAL = """
import hmac, socket, sys
address, port, node, uid, key = sys.argv[1:]
with socket.create_connection((address, int(port)), 30) as peer, peer.makefile("rb") as answers:
    nonces = answers.read(32) + bytes(32)
    peer.sendall(bytes(32) + hmac.digest(key.encode(), f"dialer {uid} {node} ".encode() + nonces, "sha256"))
    print("joined" if answers.read(32) else "refused")
"""


class Job:
    """A domain, and a pod of it on each node that it is started on."""

    def __init__(self, cluster, namespace, name, nodes=2):
        self.cluster, self.namespace, self.name, self.pods = cluster, namespace, name, []
        spec = {"numNodes": nodes, "channel": {"resourceClaimTemplate": {"name": name}}}
        domain = {"kind": "ComputeDomain", "metadata": {"name": name}, "spec": spec}
        self.uid = cluster.api.apply(domain, namespace.name)["metadata"]["uid"]

    def start(self, *nodes):
        for node in nodes:
            self.pods.append(name := f"{self.name}-{node}")
            self.namespace.apply(harness.pod(name, templates=[self.name], script=SERVE_OWN_NAME, **on(node)))

    def wait(self, what, probe):
        return harness.wait_for(what, probe, timeout=90, explain=lambda: describe(self.cluster, self.namespace))

    def runs(self):
        return all(self.namespace.get("Pod", pod)["status"]["phase"] == "Running" for pod in self.pods)

    @property
    def status(self):
        return self.namespace.get("ComputeDomain", self.name).get("status", {})

    @property
    def nodes(self):
        return {node["name"]: node for node in self.status.get("nodes", ())}

    @property
    def indices(self):
        return {name: node["index"] for name, node in self.nodes.items()}

    def daemon(self, node):
        found = self.cluster.api.find("Pod", HOME, f"spec.nodeName={node}", f"{NAMES.domain_label}={self.uid}")
        return next((pod for pod in found if not pod["metadata"].get("deletionTimestamp")), None)

    def key(self):
        return base64.b64decode(self.cluster.api.get("Secret", NAMES.daemon(self.uid), HOME)["data"]["key"]).decode()

    def wait_whole(self):
        """Ready, and each pod is answered by every pod of the job, and by no other, at the addresses in its list."""
        self.wait("the domain to be ready", lambda: self.status.get("status") == "Ready")
        answers = [f"{index} {self.name}-{node}" for node, index in self.indices.items()]
        for pod in self.pods:
            self.wait(f"{pod} to reach its peers", lambda pod=pod: self._ask(pod) == answers)

    def _ask(self, pod):
        return self.namespace.exec(pod, f"test ! -e $COMPUTE_DOMAIN_PEERS || {ASK_EACH_PEER}").splitlines()

    def delete_domain(self):
        self.cluster.api.delete("ComputeDomain", self.name, self.namespace.name)


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def describe(cluster, namespace):
    lines = [namespace.describe(), *(str(each.get("status")) for each in cluster.api.find("ComputeDomain"))]
    lines += [f"{event['reason']}: {event['message']}" for event in cluster.api.find("Event", HOME)][-25:]
    for pod in cluster.api.find("Pod", HOME):
        lines += [f"{pod['metadata']['name']}:", *harness.Install(cluster, HOME).log(pod).splitlines()[-15:]]
    return "\n".join([*lines, f"in the cluster: {leftovers(cluster)}"])


def leftovers(cluster):
    api = cluster.api
    found = [key for node in api.find("Node") for key in node["metadata"]["labels"] if key.startswith(DRIVER)]
    everything = {kind: api.find(kind) for kind in ("ComputeDomain", "ComputeDomainMember", "ResourceClaimTemplate")}
    everything |= {kind: api.find(kind, HOME) for kind in ("Secret", "ResourceClaim")}
    everything |= {kind: api.find(kind, labels=NAMES.domain_label) for kind in ("DaemonSet", "Pod")}
    found += [f"{kind} {each['metadata']['name']}" for kind, objects in everything.items() for each in objects]
    for node in cluster.nodes:
        found += map(str, node.path(f"/var/lib/kubelet/plugins/{DRIVER}/data/domains").glob("*"))
        found += map(str, node.path("/var/run/cdi").glob(f"*{DRIVER}*"))
    return found


def agent_on(cluster, node):
    return cluster.api.find("Pod", HOME, f"spec.nodeName={node}", f"app.kubernetes.io/instance={HOME}")[0]


def controller(cluster):
    found = cluster.api.find("Pod", HOME, labels=f"app.kubernetes.io/name={CONTROLLER}")
    return next(pod for pod in found if not pod["metadata"].get("deletionTimestamp"))


def running_container(cluster, pod):
    found = cluster.api.get("Pod", pod["metadata"]["name"], HOME)
    return next(
        (c["containerID"] for c in found["status"].get("containerStatuses", ()) if "running" in c["state"]), None
    )


def node_of(cluster, pod):
    return next(node for node in cluster.nodes if node.name == pod["spec"]["nodeName"])


def send(cluster, signal, *pods):
    """Returns the containers' IDs."""
    containers = [harness.wait_for("a container", lambda pod=pod: running_container(cluster, pod)) for pod in pods]
    for pod, container in zip(pods, containers, strict=True):
        id = container.partition("://")[2]
        node_of(cluster, pod).run("ctr", "-n", "k8s.io", "tasks", "kill", "--signal", signal, id)
    return containers


def crash(job, *pods):
    """Until each has been started again."""
    for pod, before in zip(pods, send(job.cluster, "KILL", *pods), strict=True):
        job.wait("a restart", lambda pod=pod, before=before: running_container(job.cluster, pod) not in (None, before))


def hurry(cluster):
    """After a call that its driver did not answer, the kubelet waits up to 90 s, unless the pod changes."""
    for pod in cluster.api.find("Pod"):
        metadata = pod["metadata"]
        if pod["spec"].get("resourceClaims") and pod["status"]["phase"] == "Pending":
            touched = {"name": metadata["name"], "uid": metadata["uid"], "annotations": {"at": str(int(time.time()))}}
            body = {"apiVersion": "v1", "kind": "Pod", "metadata": touched}
            path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}"
            cluster.api.request("PATCH", path, body, fieldManager="hurry")


def doctor(cluster, *arguments):
    script = '"$@" -o json || test $? = 1'
    printed = cluster.node.run("sh", "-c", script, "sh", sys.executable, "-m", "devlet", "doctor", *arguments)
    return json.loads(printed)["checks"]


def metrics(cluster):
    address = f"http://{controller(cluster)['status']['podIP']}:8080/metrics"
    fetch = (
        "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).read().decode())"
    )
    return cluster.node.run(sys.executable, "-c", fetch, address).splitlines()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    path = tmp_path_factory.mktemp("domains") / "devlet.yaml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def install(cluster, image, settings):
    """It goes with the cluster, which is this file's own."""
    install = harness.Install(cluster, HOME)
    install.apply_manifests("--config", settings)
    harness.wait_for(
        "both agents and the controller",
        lambda: len(cluster.slices(DRIVER)) == 2 and cluster.api.get("Lease", CONTROLLER, HOME),
        timeout=120,
        explain=install.describe,
    )
    return install


@pytest.fixture
def make_job(cluster, install, namespace):
    """In the end the pods go, then the domains, and nothing may be left."""
    jobs = []
    yield lambda name, **options: jobs.append(Job(cluster, namespace, name, **options)) or jobs[-1]
    namespace.delete(*namespace.pods())
    for job in jobs:
        job.delete_domain()
    jobs[0].wait("all of the domains to go", lambda: not leftovers(cluster))


@pytest.mark.slow
def test_two_jobs_on_the_same_nodes_each_get_a_fabric_of_their_own(cluster, namespace, make_job):
    began, first = time.monotonic(), make_job("first")
    first.start("node-1", "node-2")
    first.wait("both pods to run", first.runs)
    print(f"from the domain's creation until both pods ran: {time.monotonic() - began:.1f} s")
    # The second job is served by another leader.
    leader = controller(cluster)["metadata"]
    cluster.api.delete("Pod", leader["name"], HOME)
    first.wait("the leader's end", lambda: not cluster.api.get("Pod", leader["name"], HOME))
    second = make_job("second")
    second.start("node-1", "node-2")
    first.wait_whole()
    second.wait("both pods to run", second.runs)
    second.wait_whole()

    def dial(uid, key):
        peer = second.nodes["node-2"]["ipAddress"], str(Settings().port), "node-2"
        return cluster.node.run(sys.executable, "-c", DIAL, *peer, uid, key).strip()

    assert dial(second.uid, second.key()) == "joined"
    assert dial(first.uid, first.key()) == dial(second.uid, first.key()) == "refused"
    assert set(metrics(cluster)) >= {
        f'devlet_compute_domains{{driver="{DRIVER}",status="Ready"}} 2.0',
        f'devlet_compute_domain_members{{driver="{DRIVER}",status="Ready"}} 4.0',
    }

    before = second.nodes
    namespace.delete(*first.pods)
    first.wait("its nodes to leave", lambda: not first.nodes and not first.daemon("node-1"))
    first.delete_domain()
    first.wait("its end", lambda: not [each for each in leftovers(cluster) if first.uid in each or "first" in each])
    assert second.nodes == before
    second.wait_whole()


@pytest.mark.slow
def test_kills_at_each_stage_end_in_the_same_state(cluster, install, namespace, make_job):
    # The second node comes first, so that indices given out afresh, by name, would differ.
    job, indices = make_job("job"), {"node-2": 0, "node-1": 1}
    job.start("node-2")
    job.wait("the first member", lambda: "ipAddress" in job.nodes.get("node-2", ()))

    namespace.apply(harness.claim("gpu", f"gpu.{UNRELATED}"))
    namespace.run(harness.pod("unrelated", claims=["gpu"], **on("node-2")))
    status = ["exec", agent_on(cluster, "node-2")["metadata"]["name"], "--", "devlet", "status", "-o", "json"]
    assert "is not ready: 1 of its 2 nodes have joined" in install.kubectl(*status)
    [why] = [each for each in doctor(cluster, f"--pod={namespace.name}/job-node-2") if each["check"] == "domain"]
    assert (why["result"], "1 more of its nodes" in why["message"]) == ("finding", True)

    crash(job, agent_on(cluster, "node-2"), controller(cluster), job.daemon("node-2"))
    assert not job.runs()
    job.start("node-1")
    job.wait("both pods to run", lambda: hurry(cluster) or job.runs())
    job.wait_whole()
    assert job.indices == indices

    # This time one daemon's pod goes too, and its successor has another address.
    before = job.nodes["node-2"]["ipAddress"]
    cluster.api.delete("Pod", job.daemon("node-2")["metadata"]["name"], HOME)
    crash(job, agent_on(cluster, "node-1"), controller(cluster), job.daemon("node-1"))
    job.wait("a new address", lambda: job.nodes["node-2"].get("ipAddress", before) != before)
    job.wait_whole()
    assert job.indices == indices
    show = "echo $COMPUTE_DOMAIN_RANK; cat $COMPUTE_DOMAIN_NODES"
    for node, index in indices.items():
        listed = [f"{each['index']} {name} {each['ipAddress']}" for name, each in job.nodes.items()]
        expected = "\n".join([str(index), *listed])
        job.wait("current lists", lambda node=node, expected=expected: namespace.exec(f"job-{node}", show) == expected)

    # A daemon that does not stop holds the teardown half way.
    stuck = job.daemon("node-2")
    send(cluster, "STOP", stuck)
    job.delete_domain()
    job.wait("the teardown to begin", lambda: not cluster.api.find("DaemonSet", labels=NAMES.domain_label))
    send(cluster, "KILL", controller(cluster), agent_on(cluster, "node-2"), stuck)
    job.wait("all but the pods' own files to go", lambda: all(each.startswith("/") for each in leftovers(cluster)))
    assert job.runs()


def refusal(api, method, path, body=None):
    """A dry run passes through authorization and admission like any write."""
    options = {"fieldManager": "test", "force": "true"} if method == "PATCH" else {}
    try:
        api.request(method, path, body, **options, **({} if method == "GET" else {"dryRun": "All"}))
    except harness.ApiError as error:
        return str(error)
    return ""


@pytest.mark.slow
def test_claims_and_accounts_get_no_more_than_is_theirs(cluster, install, namespace, settings, make_job):
    job, stranger = make_job("job", nodes=1), harness.Namespace(cluster, "stranger")
    job.start("node-1")
    real = {"domainNamespace": namespace.name, "domainName": "job", "domainUid": job.uid}
    claims = {
        "missing": (namespace, "channel", real | {"domainName": "other"}, "does not exist"),
        "earlier": (namespace, "channel", real | {"domainUid": "of-an-earlier-one"}, "does not exist"),
        "foreign": (stranger, "channel", real, "is in another namespace"),
        "posing": (namespace, "daemon", real, "only the domain's own daemon"),
    }
    for name, (where, resource, parameters, _) in claims.items():
        requests = [harness.request(resource, f"{resource}.{DRIVER}")]
        where.apply(harness.claim(name, DRIVER, requests=requests, parameters=parameters))
        where.apply(harness.pod(name, claims=[name], **on("node-2")))
    for name, (where, _, _, reason) in claims.items():
        assert reason in where.wait_event(name, "FailedPrepareDynamicResources")
    job.wait("the pod to run", job.runs)
    assert list(job.nodes) == ["node-1"]
    stranger.delete("foreign")
    checks = doctor(cluster, f"--config={settings}", "--node-name=node-1")
    assert [each["result"] for each in checks if each["check"] in ("definitions", "controller")] == ["ok", "ok"]
    in_pod = install.kubectl(
        "exec", agent_on(cluster, "node-1")["metadata"]["name"], "--", "devlet", "doctor", "-ojson"
    )
    results = {each["check"]: each["result"] for each in json.loads(in_pod)["checks"]}
    assert (results["permissions"], results["definitions"], results["controller"]) == ("ok", "ok", "not-checked")

    def account_of(pod):
        bound = ["--bound-object-kind=Pod", f"--bound-object-name={pod['metadata']['name']}"]
        token = install.kubectl("create", "token", pod["spec"]["serviceAccountName"], *bound)
        return cluster.api.with_token(token.strip())

    agent, daemon, leader = map(account_of, [agent_on(cluster, "node-1"), job.daemon("node-1"), controller(cluster)])

    def label(api, node, key, spec=None, **metadata):
        body = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node, "labels": {key: "x"}, **metadata}}
        return refusal(api, "PATCH", f"/api/v1/nodes/{node}", body | ({"spec": spec} if spec else {}))

    own = f"{DRIVER}/x"
    assert label(agent, "node-1", own) == ""
    assert "its own node only" in label(agent, "node-2", own)
    for key in ("kubernetes.io/hostname", f"{UNRELATED}/x", "x"):
        assert "only the labels of its own drivers" in label(agent, "node-1", key)
    assert "nothing of its node but labels" in label(agent, "node-1", own, {"unschedulable": True})
    assert "nothing of its node but labels" in label(agent, "node-1", own, annotations={own: "x"})
    assert all("403" in label(api, "node-1", own) for api in (daemon, leader))

    [member] = cluster.api.find("ComputeDomainMember")

    def register(api, uid=job.uid, **changes):
        spec = member["spec"] | changes
        name = NAMES.member(uid, spec["nodeName"])
        metadata = {"name": name, "labels": {NAMES.domain_label: uid}}
        body = {"apiVersion": NAMES.api_version, "kind": "ComputeDomainMember", "metadata": metadata, "spec": spec}
        return refusal(api, "PATCH", f"/apis/{NAMES.api_version}/namespaces/{HOME}/computedomainmembers/{name}", body)

    assert register(daemon, ready=False) == ""
    assert "only the node that it runs on" in register(daemon, nodeName="node-2")
    assert "only in its own domain" in register(daemon, uid="another")
    assert "only its own pod" in register(daemon, podUID="another")
    assert all("403" in register(api) for api in (agent, leader))

    domain = f"/apis/{NAMES.api_version}/namespaces/{namespace.name}/computedomains/job"
    status = {"apiVersion": NAMES.api_version, "kind": "ComputeDomain", "status": {"status": "NotReady"}}
    assert refusal(leader, "PATCH", f"{domain}/status", status) == ""
    assert all("403" in refusal(api, "PATCH", f"{domain}/status", status) for api in (agent, daemon))
    for api in (agent, daemon, leader):
        assert "403" in refusal(api, "DELETE", domain)
        assert "403" in refusal(api, "GET", f"/api/v1/namespaces/{HOME}/secrets/{NAMES.daemon(job.uid)}")
        assert "403" in refusal(api, "POST", f"/apis/apps/v1/namespaces/{namespace.name}/daemonsets", {"spec": {}})
