"""The API server's address and the agent's credentials, from a kubeconfig or from the pod's service account.

Tokens and certificates are rotated while the agent runs. So they are read again when they are a minute old, and when
the server refuses them. The context and the server stay those that the agent started with. If the files cannot be used,
as between the writes of a certificate and its key, the last good ones stay. No error raised here shows a secret.
"""

import asyncio
import base64
import logging
import math
import os
import ssl
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from devlet.kube.api import ApiError, Object
from devlet.kube.exec_plugin import Issued, run_exec_plugin
from devlet.kube.kubeconfig import Context, from_kubeconfig, from_service_account
from devlet.kube.proxy import Proxy, proxy_from_environment
from devlet.model.errors import ConfigError, explain

log = logging.getLogger(__name__)

# The kubelet replaces a pod's token, and its own certificate, minutes or more before they expire.
_FILES_SECONDS = 60
_TMPFS = "/dev/shm"
# With one of these, kubectl does not run the user's exec plugin.
_STATIC_KEYS = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")


class Identity(NamedTuple):
    """What a request presents to the server. `tls` stays the same object until a certificate changes."""

    headers: tuple[tuple[str, str], ...]
    tls: ssl.SSLContext | None


def _pem(section: Object, key: str) -> bytes:
    """A kubeconfig gives PEM data either inline, under KEY-data, or as a file's path, under KEY."""
    if data := section.get(f"{key}-data"):
        return base64.b64decode(data)
    return Path(section[key]).read_bytes() if section.get(key) else b""


def _tls_context(authority: bytes, insecure: bool, certificate: bytes) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # like kubectl, accept an intermediate CA as the trust anchor
    if authority:
        tls.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    elif insecure:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    else:
        tls.load_default_certs()
    if certificate:
        # ssl loads a key only from a path. The file has no name, and is kept off the disk if /dev/shm allows.
        with tempfile.TemporaryFile(buffering=0, dir=_TMPFS if os.access(_TMPFS, os.W_OK) else None) as file:
            file.write(certificate)
            tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")  # or OpenSSL would prompt for one
    return tls


def _headers(user: Object, token: str) -> tuple[tuple[str, str], ...]:
    """The Authorization header, and the headers for the user that the kubeconfig says to impersonate."""
    basic = f"{user['username']}:{user['password']}" if user.get("username") and user.get("password") else ""
    authorization = f"Bearer {token}" if token else basic and f"Basic {base64.b64encode(basic.encode()).decode()}"
    extra = user.get("as-user-extra") or {}
    headers = [
        ("Authorization", authorization),
        ("Impersonate-User", user.get("as")),
        ("Impersonate-Uid", user.get("as-uid")),
        *(("Impersonate-Group", group) for group in user.get("as-groups") or ()),
        *((f"Impersonate-Extra-{quote(key, safe='')}", value) for key in extra for value in extra[key]),
    ]
    return tuple((name, str(value)) for name, value in headers if value)


class Credentials:
    def __init__(self, kubeconfig: str | None, context_name: str | None = None) -> None:
        self._kubeconfig = kubeconfig
        self._source = kubeconfig or "the pod's service account"
        self._tls: ssl.SSLContext | None = None
        self._tls_inputs: tuple[bytes, bool, bytes] | None = None
        self._issued: Issued | None = None
        try:
            self._context = context = (
                from_kubeconfig(kubeconfig, context_name) if kubeconfig else from_service_account()
            )
            self.namespace = context.namespace
            url = urlsplit(context.cluster["server"])
            self.authority, self.prefix = url.netloc.rpartition("@")[2], url.path.rstrip("/")
            self.server: str = url._replace(netloc=self.authority).geturl()  # without the password, as errors show it
            self._login = {"username": unquote(url.username or ""), "password": unquote(url.password or "")}
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError(f"the server {self.server!r:.80} is not an http or https URL")
            self._is_https = url.scheme == "https"
            self.host, self.port = url.hostname, url.port or (443 if self._is_https else 80)
            self.tls_name: str = context.cluster.get("tls-server-name") or self.host
            # A pod reaches its own cluster directly, even if a proxy's variables have been added to every pod.
            proxy = context.cluster.get("proxy-url") or (
                kubeconfig and proxy_from_environment(url.scheme, self.host, self.port)
            )
            self.proxy = Proxy(proxy) if proxy else None
            self._update_tls(context)
        except Exception as error:  # a malformed file can cause nearly anything
            problem = f"cannot load credentials ({explain(error)})"
            raise ConfigError(f"{self._source}: {problem}; check --kubeconfig") from None
        self._identity = Identity((), None)
        self._good_until = -math.inf
        self._problem = ""
        self._renewing = asyncio.Lock()

    def _update_tls(self, context: Context) -> None:
        if not self._is_https:
            return
        if certificate := _pem(context.user, "client-certificate"):
            certificate += b"\n" + _pem(context.user, "client-key")
        elif self._issued:
            certificate = self._issued.certificate
        insecure = context.cluster.get("insecure-skip-tls-verify") is True
        inputs = _pem(context.cluster, "certificate-authority"), insecure, certificate
        if inputs != self._tls_inputs:
            self._tls, self._tls_inputs = _tls_context(*inputs), inputs

    def _read_files_again(self) -> None:
        try:
            context = from_kubeconfig(self._kubeconfig, self._context.name) if self._kubeconfig else self._context
            if context.cluster["server"] != self._context.cluster["server"]:
                raise ValueError("it now names another server, which needs a restart")
            self._update_tls(context)
            self._context, self._problem = context, ""
        except Exception as error:
            if self._problem != (problem := explain(error)):
                log.warning("%s: the earlier credentials stay in use: %s", self._source, problem)
            self._problem = problem

    async def _token(self, *, refused: bool) -> str:
        cluster, user = self._context.cluster, self._context.user
        if user.get("exec") and not any(map(user.get, _STATIC_KEYS)):
            if refused or not self._issued or time.time() >= self._issued.expires:
                self._issued = await run_exec_plugin(user["exec"], cluster, _pem(cluster, "certificate-authority"))
            self._update_tls(self._context)
            return self._issued.token
        self._issued = None
        return (Path(user["tokenFile"]).read_text() if user.get("tokenFile") else str(user.get("token") or "")).strip()

    async def identity(self, refused: Identity | None = None) -> Identity:
        """The credentials for the next request. After a 401, pass the `refused` ones to bypass the cache."""
        async with self._renewing:
            if self._identity == refused or time.monotonic() >= self._good_until:
                if self._good_until != -math.inf:
                    self._read_files_again()
                try:
                    token = await self._token(refused=self._identity == refused)
                    self._identity = Identity(_headers(self._login | self._context.user, token), self._tls)
                except (OSError, ValueError, KeyError, TypeError) as error:
                    self._issued, self._good_until = None, time.monotonic()
                    raise ApiError(0, f"cannot get credentials for the API server ({explain(error)})") from None
                lifetime = self._issued.expires - time.time() if self._issued else math.inf
                self._good_until = time.monotonic() + min(_FILES_SECONDS, lifetime)
            return self._identity
