"""Reads a well-formed `devlet run` without Typer, which would stay in the agent's memory: 10 MiB on every node.

Whatever is in doubt is left to Typer, so help and every usage error are its own.
"""

import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from devlet.cli.start import Api, Arguments, Level


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError


def _file(text: str) -> Path:
    _require(os.access(text, os.R_OK))
    return Path(text)


def _folder(text: str) -> Path:
    _require(os.path.isdir(text))
    return _file(text)


def _host_path(text: str) -> str:
    _require(text.startswith("/"))
    return posixpath.normpath(text)


def _format(text: str) -> str:
    _require(text in ("text", "json"))
    return text


class Option(NamedTuple):
    flags: Sequence[str]
    variables: Sequence[str]
    read: Callable[[str], object] = str


OPTIONS = {
    "config": Option(["--config"], ["DEVLET_CONFIG"], _file),
    "devices": Option(["--device"], []),
    "domain": Option(["--domain"], ["DEVLET_DOMAIN"]),
    "api": Option(["--api"], ["DEVLET_API"], Api),
    "node_name": Option(["--node-name"], ["DEVLET_NODE_NAME", "NODE_NAME"]),
    "kubeconfig": Option(["--kubeconfig"], ["DEVLET_KUBECONFIG", "KUBECONFIG"]),
    "kubelet_dir": Option(["--kubelet-dir"], ["DEVLET_KUBELET_DIR"], _host_path),
    "device_plugin_dir": Option(
        ["--device-plugin-dir", "--plugin-directory"], ["DEVLET_DEVICE_PLUGIN_DIR"], _host_path
    ),
    "cdi_dir": Option(["--cdi-dir"], ["DEVLET_CDI_DIR"], _host_path),
    "nri_socket": Option(["--nri-socket"], ["DEVLET_NRI_SOCKET"], _host_path),
    "host_root": Option(["--host-root"], ["DEVLET_HOST_ROOT"], _folder),
    "listen": Option(["--listen"], ["DEVLET_LISTEN"]),
    "listen_grpc": Option(["--listen-grpc"], ["DEVLET_LISTEN_GRPC"]),
    "program": Option(["--program"], ["DEVLET_PROGRAM"]),
    "log_level": Option(["--log-level"], ["DEVLET_LOG_LEVEL"], Level),
    "log_format": Option(["--log-format"], ["DEVLET_LOG_FORMAT"], _format),
}
_BY_FLAG = {flag: name for name, option in OPTIONS.items() for flag in option.flags}


def _parse(argv: Sequence[str], environment: Mapping[str, str]) -> Arguments:
    given: dict[str, Any] = {"devices": ()}
    words = iter(argv)
    for word in words:
        if not word.startswith("-"):
            _require(bool(word) and "driver" not in given)
            given["driver"] = word
            continue
        flag, equals, text = word.partition("=")
        text = text if equals else next(words, "")
        _require(flag in _BY_FLAG and text[:1] not in ("", "-"))
        name = _BY_FLAG[flag]
        given[name] = (*given[name], text) if name == "devices" else OPTIONS[name].read(text)
    for name, option in OPTIONS.items():
        if name not in given and (text := next(filter(None, map(environment.get, option.variables)), "")):
            given[name] = option.read(text)
    return Arguments(**given)


def parse(argv: Sequence[str], environment: Mapping[str, str]) -> Arguments | None:
    """`argv` is what follows `run`."""
    try:
        return _parse(argv, environment)
    except ValueError:
        return None
