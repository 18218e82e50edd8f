"""Reads one context from kubeconfig files, by kubectl's rules (client-go's tools/clientcmd/loader.go).

Of several files, the first that sets `current-context` decides it, and the first that has a cluster, user or context
of some name supplies all of that entry. A relative path is relative to the file in which it is written.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from devlet.kube.api import POD_ACCOUNT, Object

_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Context(NamedTuple):
    """`cluster` and `user` have a kubeconfig's keys, with every path absolute."""

    name: str
    cluster: Object
    user: Object
    namespace: str


def _with_absolute_paths(entry: Object, folder: Path) -> Object:
    entry = entry | {key: str(folder / entry[key]) for key in _PATH_KEYS if entry.get(key)}
    if (plugin := entry.get("exec")) and "/" in plugin["command"]:  # a bare name is looked up in $PATH
        entry["exec"] = plugin | {"command": str(folder / plugin["command"])}
    return entry


def _entry(files: Mapping[Path, Object], kind: str, name: object) -> Object:
    for path, config in files.items():
        for each in config.get(f"{kind}s") or ():
            if each["name"] == name:
                return _with_absolute_paths(each[kind] or {}, path.parent)
    raise ValueError(f"it has no {kind} {name!r:.80}")


def from_kubeconfig(listed: str, name: str | None = None) -> Context:
    """The context `name`, or else the current one. `listed` has the form of $KUBECONFIG."""
    paths = [Path(each).expanduser().absolute() for each in listed.split(os.pathsep)]
    files = {path: yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {} for path in paths}
    name = name or next(filter(None, (config.get("current-context") for config in files.values())), "")
    if not name:
        raise ValueError("it has no current-context")
    context = _entry(files, "context", name)
    user = _entry(files, "user", context["user"]) if context.get("user") else {}
    if user.get("auth-provider") and not (user.keys() & {"token", "tokenFile", "exec"}):
        raise ValueError("auth-provider is not supported; use a token, a certificate or exec")
    return Context(name, _entry(files, "cluster", context["cluster"]), user, context.get("namespace") or "default")


def from_service_account() -> Context:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = {"server": server, "certificate-authority": str(POD_ACCOUNT / "ca.crt")}
    namespace = (POD_ACCOUNT / "namespace").read_text().strip()
    return Context("", cluster, {"tokenFile": str(POD_ACCOUNT / "token")}, namespace)
