"""The agent's way to a real API server: kubeconfigs, a proxy, rotation, a slow webhook and a stalled watch."""

import base64
import contextlib
import http.server
import json
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pytest

from dev import harness
from tests.kube.proxy import Proxy
from tests.kube.test_credentials import plugin

# The node's own address. kubectl uses no proxy from the environment for the loopback interface.
SERVER = "https://198.18.0.1:443"


@pytest.fixture
def state(node):
    return Path(node.settings["REALNODE"])


@pytest.fixture
def proxy(node):
    with contextlib.closing(Proxy(node.listen(), lambda: node.connect(443))) as proxy:
        yield proxy


@pytest.fixture
def mock(config, driver):
    return config({"type": "mock", "name": driver, "api": "dra", "resources": {"card": {"count": 1}}})


def certificate(state, subject):
    """A client certificate that the API server accepts, and its key."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -out - -CA api.crt"
    command = [*request.split(), "-CAkey", "api.key", "-subj", subject]
    pem = subprocess.run(command, cwd=state, capture_output=True, check=True, text=True).stdout
    key, mark, rest = pem.partition("-----BEGIN CERTIFICATE")
    return mark + rest, key


def kubeconfigs(folder, state, user, **cluster):
    """The value of $KUBECONFIG for two files, of which neither is enough."""
    first = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [
            {"name": "c", "cluster": {"server": SERVER, "certificate-authority": f"{state}/api.crt", **cluster}}
        ],
    }
    (folder / "first").write_text(json.dumps(first))
    (folder / "second").write_text(json.dumps({"users": [{"name": "u", "user": user}]}))
    return f"{folder}/first:{folder}/absent:{folder}/second"


def delete_slices(cluster, driver):
    for each in cluster.slices(driver):
        cluster.api.delete("ResourceSlice", each["metadata"]["name"])


@pytest.mark.slow
def test_agent_and_kubectl_read_the_same_kubeconfigs(cluster, node, driver, mock, state, proxy, tmp_path):
    status = dict(
        zip(("clientCertificateData", "clientKeyData"), certificate(state, "/CN=me/O=system:masters"), strict=True)
    )
    user = plugin(tmp_path, status, provideClusterInfo=True, interactiveMode="Never")
    issued = {"apiVersion": user["exec"]["apiVersion"], "kind": "ExecCredential", "status": status}
    (tmp_path / "issued").write_text(json.dumps(issued))
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    env = {
        "KUBECONFIG": kubeconfigs(tmp_path, state, user, extensions=extensions),
        "HTTPS_PROXY": f"127.0.0.1:{proxy.port}",
    }
    node.run("env", *(f"{name}={value}" for name, value in env.items()), "kubectl", "get", "--raw", "/version")
    tunnels = len(proxy.asked)

    cluster.start_agent("--config", mock, env=env)

    assert cluster.devices(driver)
    assert 0 < tunnels < len(proxy.asked)
    for_kubectl, for_agent = map(json.loads, filter(None, (tmp_path / "asked").read_text().splitlines()))
    assert for_agent == for_kubectl


@pytest.mark.slow
def test_rotated_certificate_is_used_without_a_restart(cluster, driver, mock, state, tmp_path):
    (tmp_path / "client").write_text("".join(certificate(state, "/CN=nobody")))
    env = {"KUBECONFIG": kubeconfigs(tmp_path, state, {"client-certificate": "client", "client-key": "client"})}
    agent = cluster.start_agent("--config", mock, env=env, wait=False)
    harness.wait_for("a refusal", lambda: 'User "nobody"' in agent.log, explain=agent.describe)

    (tmp_path / "client").write_text("".join(certificate(state, "/CN=me/O=system:masters")))

    harness.wait_for("the slices", lambda: cluster.devices(driver), timeout=90, explain=agent.describe)


@pytest.mark.slow
def test_slices_that_are_deleted_while_the_watch_has_stalled_return(cluster, driver, mock, state, proxy, tmp_path):
    """In the first minutes the agent also polls its slices, so this one is run without that."""
    (tmp_path / "sitecustomize.py").write_text(
        "from devlet.core.timing import Timing\nTiming.__init__.__kwdefaults__['wipe_window'] = 0\n"
    )
    user = {"token": (state / "tokens.csv").read_text().partition(",")[0]}
    listed = kubeconfigs(tmp_path, state, user, **{"proxy-url": f"http://127.0.0.1:{proxy.port}"})
    agent = cluster.start_agent("--config", mock, env={"KUBECONFIG": listed, "PYTHONPATH": str(tmp_path)})

    def requests(verb):
        lines = cluster.api.request("GET", "/metrics").splitlines()
        own = [each for each in lines if each.startswith("apiserver_request_total{") and '"resourceslices"' in each]
        return sum(int(each.split()[-1]) for each in own if f'verb="{verb}"' in each)

    def pause_ends():
        time.sleep(1)  # the metrics are large
        return requests("WATCH") > watches

    watches = requests("WATCH")
    harness.wait_for("the first watch to end", pause_ends, timeout=70)
    tunnels, watches, lists = len(proxy.asked), requests("WATCH"), requests("LIST")
    harness.wait_for("the renewed watch to end", pause_ends, timeout=70)
    assert (len(proxy.asked), requests("LIST")) == (tunnels, lists)

    proxy.stall()
    delete_slices(cluster, driver)

    harness.wait_for("the slices", lambda: cluster.devices(driver), timeout=65, explain=agent.describe)


class SlowWebhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(review)
        time.sleep(12)
        review["response"] = {"uid": review.pop("request")["uid"], "allowed": True}
        self.send_response(200)
        self.send_header("Content-Length", str(len(body := json.dumps(review).encode())))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.slow
def test_devices_are_published_through_a_slow_webhook(cluster, node, driver, mock, state, request):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(state / "api.crt", state / "api.key")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowWebhook, bind_and_activate=False)
    server.socket.close()
    server.socket, server.asked = tls.wrap_socket(node.listen(), server_side=True), []
    threading.Thread(target=server.serve_forever).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    webhook = {
        "name": driver,
        "clientConfig": {
            "url": f"https://127.0.0.1:{server.socket.getsockname()[1]}",
            "caBundle": base64.b64encode((state / "api.crt").read_bytes()).decode(),
        },
        "rules": [
            {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["resourceslices"]}
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
    }
    cluster.api.apply({"kind": "ValidatingWebhookConfiguration", "metadata": {"name": driver}, "webhooks": [webhook]})
    request.addfinalizer(lambda: cluster.api.delete("ValidatingWebhookConfiguration", driver))

    agent = cluster.start_agent("--config", mock, wait=False)

    harness.wait_for("the slices", lambda: cluster.devices(driver), timeout=60, explain=agent.describe)
    assert server.asked
    assert "cannot publish" not in agent.log
