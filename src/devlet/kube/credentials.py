"""The API server's address and the agent's credentials, from a kubeconfig or from the pod's service account.

A kubeconfig may give a token, a token file, an exec plugin, a client certificate or a password. A token from a file or
a plugin is cached, and is fetched again when the server refuses it. No error raised here shows a token or a password.
"""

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

# The kubelet replaces a pod's token minutes before it expires, so reading the file once a minute is enough.
_TOKEN_FILE_SECONDS = 60
_PLUGIN_SECONDS = 30
_TMPFS = "/dev/shm"


def _kubeconfig_entry(config: Object, kind: str, name: object) -> Object:
    for each in config.get(f"{kind}s") or ():
        if each["name"] == name:
            return dict(each[kind] or {})
    raise ValueError(f"it has no {kind} {name!r:.80}")


def _from_service_account() -> tuple[Object, Object, str]:
    """The cluster, the user and the namespace, in the form that a kubeconfig would give them."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace = (POD_ACCOUNT / "namespace").read_text().strip()
    return {"server": server, "certificate-authority": "ca.crt"}, {"tokenFile": "token"}, namespace


def _from_kubeconfig(path: Path) -> tuple[Object, Object, str]:
    config = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    context = _kubeconfig_entry(config, "context", config.get("current-context"))
    user = _kubeconfig_entry(config, "user", context["user"]) if context.get("user") else {}
    if user.get("auth-provider") and not (user.keys() & {"token", "tokenFile", "exec"}):
        raise ValueError("auth-provider is not supported; use a token, a certificate or exec")
    return _kubeconfig_entry(config, "cluster", context["cluster"]), user, context.get("namespace") or "default"


class Credentials:
    def __init__(self, kubeconfig: str | None) -> None:
        try:
            path = Path(kubeconfig).expanduser() if kubeconfig else None
            self._folder = path.parent if path else POD_ACCOUNT
            cluster, self._user, self.namespace = _from_kubeconfig(path) if path else _from_service_account()
            url = urlsplit(cluster["server"])
            self.authority, self.prefix = url.netloc.rpartition("@")[2], url.path.rstrip("/")
            self.server: str = url._replace(netloc=self.authority).geturl()  # without the password, as errors show it
            if url.username and url.password:
                self._user = {"username": unquote(url.username), "password": unquote(url.password), **self._user}
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError(f"the server {self.server!r:.80} is not an http or https URL")
            self.host, self.port = url.hostname, url.port or (443 if url.scheme == "https" else 80)
            self.tls = self._tls(cluster) if url.scheme == "https" else None
            self.tls_name: str | None = (cluster.get("tls-server-name") or None) if self.tls else None
        except Exception as error:  # a malformed file can cause nearly anything
            source = kubeconfig or "the pod's service account"
            raise ConfigError(f"{source}: cannot load credentials ({explain(error)}); check --kubeconfig") from None
        self._token: tuple[str, float] | None = None
        self._fetching = asyncio.Lock()

    def _pem(self, section: Object, key: str) -> bytes:
        """A kubeconfig gives PEM data either inline, under KEY-data, or as a file's path, under KEY."""
        if data := section.get(f"{key}-data"):
            return base64.b64decode(data)
        return (self._folder / section[key]).read_bytes() if section.get(key) else b""

    def _tls(self, cluster: Object) -> ssl.SSLContext:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # like kubectl, accept an intermediate CA as the trust anchor
        if authority := self._pem(cluster, "certificate-authority"):
            tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        elif cluster.get("insecure-skip-tls-verify") is True:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        else:
            tls.load_default_certs()
        if certificate := self._pem(self._user, "client-certificate"):
            # ssl loads a key only from a path. The file has no name, and is kept off the disk if /dev/shm allows.
            with tempfile.TemporaryFile(buffering=0, dir=_TMPFS if os.access(_TMPFS, os.W_OK) else None) as file:
                file.write(certificate + b"\n" + self._pem(self._user, "client-key"))
                tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return tls

    async def _run_exec_plugin(self, plugin: Object) -> str:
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
            raise ValueError(
                f"the exec plugin ended with status {process.returncode}: {errors.decode(errors='replace')[-200:]}"
            )
        return str(json.loads(output)["status"]["token"])

    async def _new_token(self) -> tuple[str, float]:
        """A token, and the monotonic time until which it may be cached."""
        try:
            if file := self._user.get("tokenFile"):
                return (self._folder / file).read_text().strip(), time.monotonic() + _TOKEN_FILE_SECONDS
            return await self._run_exec_plugin(self._user["exec"]), float("inf")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ApiError(0, f"cannot get a token for the API server ({explain(error)})") from None

    async def authorization(self, refused: str | None = None) -> str | None:
        """The value of the Authorization header. After a 401, pass the `refused` value to bypass the cache."""
        user = self._user
        if user.get("tokenFile") or (user.get("exec") and not user.get("token")):
            async with self._fetching:
                if not self._token or time.monotonic() > self._token[1] or f"Bearer {self._token[0]}" == refused:
                    self._token = await self._new_token()
                return f"Bearer {self._token[0]}"
        if user.get("token"):
            return f"Bearer {str(user['token']).strip()}"
        if user.get("username") and user.get("password"):
            return "Basic " + base64.b64encode(f"{user['username']}:{user['password']}".encode()).decode()
        return None
