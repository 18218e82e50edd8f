"""Checks of the options' values that need no Typer."""

import os
import socket

from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_subdomain


def node_name(given: str | None) -> str:
    name = given or socket.gethostname().lower()
    if not is_dns_subdomain(name):
        raise ConfigError(f"{name!r:.80} cannot be a node's name; pass --node-name as 'kubectl get nodes' shows it")
    return name


def kubeconfig_path(given: str | None) -> str | None:
    """Of a list, as $KUBECONFIG may be, the first file that exists."""
    if not given:
        return None
    for path in given.split(os.pathsep):
        if os.path.isfile(path):
            return path
    raise ConfigError(f"{given}: no such file; correct --kubeconfig or $KUBECONFIG")


def listen_address(given: str | None, flag: str = "--listen") -> tuple[str, int] | None:
    if not given:
        return None
    host, colon, port = given.rpartition(":")
    if not (colon and port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise ConfigError(f"{flag} {given!r:.80} is not HOST:PORT; write it like 127.0.0.1:8080, or :8080 for all")
    return host.strip("[]"), int(port)
