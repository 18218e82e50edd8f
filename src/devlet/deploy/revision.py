"""Puts the files that must change node by node into the agent's pod template, as annotations.

A DaemonSet rolls out, and `kubectl rollout undo` restores, only what is in that template. A ConfigMap changes on all
nodes at once. One ConfigMap for each revision would not do either: kubectl never deletes the old ones, and Helm deletes
them while pods still use them. The downward API shows the annotations as files, in one folder with the config.
"""

import json
import re

from devlet.deploy.config_map import CONFIG_KEY, scripts_of
from devlet.deploy.install import Install, Object
from devlet.model.errors import ConfigError
from devlet.model.names import digest

# An object's annotations may have 256 KiB in all, and `kubectl apply` copies the whole DaemonSet into one, as JSON.
_MAX_BYTES = 128 * 1024
# Helm passes the pod template through JSON and then reads that as YAML, which changes or refuses these characters.
_NOT_KEPT_BY_HELM = re.compile("[\x7f-\x9f\ufffe\uffff]")


def _wanted(install: Install) -> dict[str, str]:
    return {name: text for name, text in install.files.items() if install.rolling_config or name != CONFIG_KEY}


def problem(install: Install) -> str | None:
    """Why the files cannot be in the pod template. They are then read from the ConfigMap."""
    files = _wanted(install)
    if len(json.dumps(files)) > _MAX_BYTES:
        return f"{', '.join(files)} would take over 128 KiB of each pod; shorten them, or put the driver in the image"
    for name, text in files.items():
        if found := _NOT_KEPT_BY_HELM.search(text):
            return f"{name} has the control character {found[0]!a}; write it as an escape"
    return None


def _in_template(install: Install) -> dict[str, str]:
    if not (why := problem(install)):
        return _wanted(install)
    if install.rolling_config:
        raise ConfigError(f"--rolling-config cannot be used: {why}")
    return {}


def _key(name: str) -> str:
    """A file's name may be too long for an annotation's key, or start with a character that a key cannot."""
    return f"devlet/file-{digest(name)}"


def name(install: Install) -> str | None:
    """Changes whenever a file in the pod template does."""
    files = _in_template(install)
    return digest(json.dumps(files)) if files else None


def annotations(install: Install) -> dict[str, str]:
    return {_key(name): text for name, text in _in_template(install).items()}


def volume_source(install: Install) -> Object:
    """The volume that has the config and the drivers' files."""
    # Kubernetes gives these files the mode 0644 by default, with which a script cannot be run.
    mode = {"defaultMode": 0o755} if any(scripts_of(driver.entry) for driver in install.drivers) else {}
    if not (files := _in_template(install)):
        return {"configMap": {"name": install.name, **mode}}
    items = [{"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{_key(name)}']"}} for name in files]
    config = {"configMap": {"name": install.name, "items": [{"key": CONFIG_KEY, "path": CONFIG_KEY}]}}
    sources = [*([] if CONFIG_KEY in files else [config]), {"downwardAPI": {"items": items}}]
    return {"projected": {"sources": sources, **mode}}
