"""Where the API server is and how to prove who we are, from a kubeconfig or from the pod's service account."""

import asyncio
import base64
import json
import os
import ssl
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import yaml

from devlet.kube.api import POD_ACCOUNT, ApiError, Object
from devlet.model.errors import ConfigError, explain

# The kubelet replaces a pod's token minutes before it expires.
_TOKEN_FILE_SECONDS = 60
_PLUGIN_SECONDS = 30
_MEMORY = "/dev/shm"


def _named(config: Object, kind: str, name: object) -> Object:
    for each in config.get(f"{kind}s") or ():
        if each["name"] == name:
            return dict(each[kind] or {})
    raise ValueError(f"it has no {kind} {name!r:.80}")


def _in_pod() -> tuple[Object, Object, str]:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace = (POD_ACCOUNT / "namespace").read_text().strip()
    return {"server": server, "certificate-authority": "ca.crt"}, {"tokenFile": "token"}, namespace


def _in_file(path: Path) -> tuple[Object, Object, str]:
    config = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    context = _named(config, "context", config.get("current-context"))
    user = _named(config, "user", context["user"]) if context.get("user") else {}
    if user.get("auth-provider") and not (user.keys() & {"token", "tokenFile", "exec"}):
        raise ValueError("auth-provider is not supported; use a token, a certificate or exec")
    return _named(config, "cluster", context["cluster"]), user, context.get("namespace") or "default"


class Credentials:
    def __init__(self, kubeconfig: str | None) -> None:
        try:
            path = Path(kubeconfig).expanduser() if kubeconfig else None
            self._folder = path.parent if path else POD_ACCOUNT
            cluster, self._user, self.namespace = _in_file(path) if path else _in_pod()
            url = urlsplit(cluster["server"])
            self.authority, self.prefix = url.netloc.rpartition("@")[2], url.path.rstrip("/")
            self.server: str = url._replace(netloc=self.authority).geturl()  # errors show it, so with no password
            if url.username and url.password:
                self._user = {"username": unquote(url.username), "password": unquote(url.password), **self._user}
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError(f"the server {self.server!r:.80} is no https address")
            self.host, self.port = url.hostname, url.port or (443 if url.scheme == "https" else 80)
            self.tls = self._tls(cluster) if url.scheme == "https" else None
            self.tls_name: str | None = (cluster.get("tls-server-name") or None) if self.tls else None
        except Exception as error:  # a malformed file can cause nearly anything
            source = kubeconfig or "the pod's service account"
            raise ConfigError(f"{source}: cannot load credentials ({explain(error)}); check --kubeconfig") from None
        self._token: tuple[str, float] | None = None
        self._asking = asyncio.Lock()

    def _pem(self, section: Object, key: str) -> bytes:
        if data := section.get(f"{key}-data"):
            return base64.b64decode(data)
        return (self._folder / section[key]).read_bytes() if section.get(key) else b""

    def _tls(self, cluster: Object) -> ssl.SSLContext:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as for kubectl, the authority need not be a root
        if authority := self._pem(cluster, "certificate-authority"):
            tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        elif cluster.get("insecure-skip-tls-verify") is True:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        else:
            tls.load_default_certs()
        if certificate := self._pem(self._user, "client-certificate"):
            # ssl takes only a path. This file has no name, and is in memory where that can be had.
            with tempfile.TemporaryFile(buffering=0, dir=_MEMORY if os.access(_MEMORY, os.W_OK) else None) as file:
                file.write(certificate + b"\n" + self._pem(self._user, "client-key"))
                tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return tls

    async def _from_plugin(self, plugin: Object) -> str:
        request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": {"interactive": False}}
        env = {**os.environ, **{each["name"]: each["value"] for each in plugin.get("env") or ()}}
        pipes: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            plugin["command"],
            *(plugin.get("args") or ()),
            env={**env, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=asyncio.subprocess.DEVNULL,
            **pipes,
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(), _PLUGIN_SECONDS)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise ValueError(f"it ended with status {process.returncode}: {errors.decode(errors='replace')[-200:]}")
        return str(json.loads(output)["status"]["token"])

    async def _new_token(self) -> tuple[str, float]:
        try:
            if file := self._user.get("tokenFile"):
                return (self._folder / file).read_text().strip(), time.monotonic() + _TOKEN_FILE_SECONDS
            return await self._from_plugin(self._user["exec"]), float("inf")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ApiError(0, f"cannot get a token for the API server ({explain(error)})") from None

    async def authorization(self, refused: str | None = None) -> str | None:
        """The header's value. After a 401, give the one that was `refused`, and a fresh one is fetched."""
        user = self._user
        if user.get("tokenFile") or (user.get("exec") and not user.get("token")):
            async with self._asking:
                if not self._token or time.monotonic() > self._token[1] or f"Bearer {self._token[0]}" == refused:
                    self._token = await self._new_token()
                return f"Bearer {self._token[0]}"
        if user.get("token"):
            return f"Bearer {str(user['token']).strip()}"
        if user.get("username") and user.get("password"):
            return "Basic " + base64.b64encode(f"{user['username']}:{user['password']}".encode()).decode()
        return None
