"""Runs a kubeconfig's exec plugin, a program that prints a token or a client certificate.

The protocol is client.authentication.k8s.io (client-go's plugin/pkg/client/auth/exec). The plugin has no terminal, so
it cannot ask the user to log in. No error raised here shows what it printed on standard output.
"""

import asyncio
import base64
import contextlib
import json
import math
import os
import signal
from datetime import datetime
from typing import NamedTuple

from devlet.kube.api import Object

_PLUGIN_SECONDS = 30
_CLUSTER_KEYS = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url", "disable-compression")
_EXTENSION = "client.authentication.k8s.io/exec"


class Issued(NamedTuple):
    token: str
    certificate: bytes
    """The certificate and its key, as PEM. Empty if the plugin gave only a token."""
    expires: float
    """In seconds since the epoch."""


def _cluster_info(cluster: Object, authority: bytes) -> Object:
    info = {key: cluster[key] for key in _CLUSTER_KEYS if cluster.get(key)}
    if authority:
        info["certificate-authority-data"] = base64.b64encode(authority).decode()
    extensions = {each["name"]: each["extension"] for each in cluster.get("extensions") or ()}
    return info | {"config": extensions.get(_EXTENSION)}


def _issued(output: bytes) -> Issued:
    match json.loads(output):
        case {"status": dict(status)} if status.get("token") or status.get("clientCertificateData"):
            pair = [status[key] for key in ("clientCertificateData", "clientKeyData") if status.get(key)]
            expiry = status.get("expirationTimestamp")
            expires = datetime.fromisoformat(expiry).timestamp() if expiry else math.inf
            return Issued(status.get("token") or "", "\n".join(pair).encode(), expires)
    raise ValueError("the exec plugin printed no ExecCredential with a token or a certificate")


async def run_exec_plugin(plugin: Object, cluster: Object, authority: bytes) -> Issued:
    spec: Object = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster, authority)
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    env = {**os.environ, **{each["name"]: each["value"] for each in plugin.get("env") or ()}}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin["command"],
            *(plugin.get("args") or ()),
            env={**env, "KUBERNETES_EXEC_INFO": json.dumps(request, default=str)},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            process_group=0,
        )
    except FileNotFoundError:
        fix = plugin.get("installHint") or "install it"
        raise ValueError(f"there is no exec plugin {plugin['command']}; {fix}") from None
    try:
        output, errors = await asyncio.wait_for(process.communicate(), _PLUGIN_SECONDS)
    except (TimeoutError, asyncio.CancelledError) as error:
        # A plugin is often a script. Its children hold the pipes open, and `wait` waits for those too.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        if isinstance(error, asyncio.CancelledError):
            raise
        raise ValueError(f"the exec plugin took over {_PLUGIN_SECONDS} s; if it needs a login, run kubectl") from None
    if process.returncode:
        said = errors.decode(errors="replace")[-200:]
        raise ValueError(f"the exec plugin ended with status {process.returncode}: {said}")
    return _issued(output)
