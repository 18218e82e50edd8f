"""Chooses the proxy for a kubeconfig's server as kubectl does, and opens a tunnel through it.

The cluster's `proxy-url` comes first. Otherwise $HTTPS_PROXY or $HTTP_PROXY applies, except to the loopback interface
and to what $NO_PROXY lists (golang.org/x/net/http/httpproxy). No error raised here shows the proxy's password.
"""

import asyncio
import contextlib
import ipaddress
import os
import ssl
from urllib.parse import unquote, urlsplit

from devlet.model.errors import explain

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name.lower(), "")


def _matches(rule: str, host: str, port: int) -> bool:
    """A rule of $NO_PROXY is `*`, an address, a CIDR range or a domain. With a dot first, it is only the subdomains."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    name = rule.removesuffix(f":{port}").strip("[]").removeprefix("*")
    return rule == "*" or (bool(name) and (host == name or host.endswith(f".{name.removeprefix('.')}")))


def proxy_from_environment(scheme: str, host: str, port: int) -> str:
    """The proxy's URL, or an empty string for a direct connection."""
    rules = ["localhost", "127.0.0.0/8", "::1", *_variable("no_proxy").lower().split(",")]
    url = _variable(f"{scheme}_proxy")
    if not url or any(_matches(rule.strip(), host, port) for rule in rules):
        return ""
    return url if "://" in url else f"http://{url}"


class Proxy:
    def __init__(self, url: str) -> None:
        try:
            self._url = urlsplit(url)
            self._port = self._url.port or _DEFAULT_PORTS.get(self._url.scheme, 0)
        except ValueError:  # its text may show the password
            self._port = 0
        if not (self._port and self._url.scheme in _DEFAULT_PORTS and self._url.hostname):
            raise ValueError("the proxy in proxy-url, $HTTPS_PROXY or $HTTP_PROXY is not an http, https or socks5 URL")
        self._host = self._url.hostname
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None

    async def tunnel(self, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Raises `OSError`. The proxy resolves `host`, which this machine may not be able to."""
        from python_socks import ProxyError, ProxyType
        from python_socks.async_.asyncio.v2 import Proxy as Connector

        kind = ProxyType.SOCKS5 if self._url.scheme.startswith("socks") else ProxyType.HTTP
        username, password = unquote(self._url.username or ""), unquote(self._url.password or "")
        connector = Connector(kind, self._host, self._port, username, password, rdns=True, proxy_ssl=self._tls)
        try:
            stream = await connector.connect(host, port)
        except (ProxyError, OSError, ValueError) as error:
            raise OSError(f"the proxy {self._host}:{self._port} failed: {explain(error)}") from None
        return stream.reader, stream.writer
