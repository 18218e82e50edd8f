"""Finds the kubelet's container runtime among the host's processes, and reads its settings for CDI and NRI.

The settings are worked out as containerd and CRI-O do it, from flags, config files, imports and drop-ins.
containerd needs the most care: its section names depend on the config's version, and its defaults and the way that it
merges imports changed in 2.0. A config that cannot be understood raises `CannotCheck`, and is never guessed at.
"""

import posixpath
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from devlet.model.doctor import CannotCheck
from devlet.platform.processes import Process, host_processes

_CDI_DIRS = ["/etc/cdi", "/var/run/cdi"]
# containerd's plugin names. The second replaces the first in config version 3.
_CRI, _CRI_2, _NRI = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime", "io.containerd.nri.v1.nri"
# k3s blanks its containerd's command line, so the --config flag cannot be read.
_K3S_CONFIG = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"


@dataclass(frozen=True)
class RuntimeConfig:
    process: Process
    files: list[str]
    """The config files that were read."""
    cdi_enabled: bool | None
    """None if the config leaves it to the default, and the runtime's release is unknown. Likewise `nri_enabled`."""
    cdi_dirs: list[str]
    cdi_section: str
    """Where to change the CDI settings, as text for a fix."""
    nri_enabled: bool | None
    nri_fix: str
    socket: str | None
    """The CRI socket. None if the CRI plugin is disabled, so that this cannot be the kubelet's runtime."""


class _ContainerdFile(msgspec.Struct):
    version: int = 0
    imports: list[str] = []
    disabled_plugins: list[str] = []
    grpc: dict[str, Any] = {}
    plugins: dict[str, dict[str, Any]] = {}


def _toml(process: Process, name: str) -> dict[str, Any]:
    return tomllib.loads(process.path(name).read_text())


def _containerd_files(process: Process, main: str) -> Iterator[tuple[str, _ContainerdFile]]:
    pending = [main] if process.path(main).exists() else []
    for name in pending:  # the list grows as imports are found; containerd also reads them breadth first
        file = msgspec.convert(_toml(process, name), _ContainerdFile)
        yield name, file
        for pattern in file.imports:
            folder, last = posixpath.split(posixpath.normpath(posixpath.join(posixpath.dirname(name), pattern)))
            if "*" in folder:
                raise CannotCheck(f"{name} imports {pattern}, and the doctor does not expand a glob in a folder's name")
            matches = sorted(path.name for path in process.path(folder).glob(last)) if "*" in last else [last]
            pending += [path for match in matches if (path := posixpath.join(folder, match)) not in pending]


def _read_containerd(process: Process, major: int | None) -> RuntimeConfig:
    """`major` is containerd's major release, 1 or 2, if it is known."""
    default = _K3S_CONFIG if process.parent_name().startswith("k3s") else "/etc/containerd/config.toml"
    main = process.flag("--config", "-config", "-c") or default
    files = dict(_containerd_files(process, main))
    version = (files[main].version or 1) if files else 2
    if version >= 3:
        major = 2
    cri: dict[str, Any] = {}
    nri: dict[str, Any] = {}
    cri_file = nri_file = main
    for name, file in files.items():
        file_version = min(file.version or version, 3) if major == 2 else min(version, 2)
        # containerd ignores a section that has another config version's name, except that 2.x migrates older names.
        cri_names = [["cri"], [_CRI], []][file_version - 1] if major != 2 else ["cri", _CRI, _CRI_2][file_version - 1 :]
        nri_names = [["nri"], [_NRI]][file_version - 1] if major != 2 else ["nri", _NRI][min(file_version, 2) - 1 :]
        # Before 2.0, an import replaces a plugin's whole section. From 2.0 it is merged key by key.
        for section in (file.plugins[key] for key in cri_names if key in file.plugins):
            if major != 2 or section.keys() & {"enable_cdi", "cdi_spec_dirs"}:
                cri, cri_file = (cri if major == 2 else {}) | section, name
        for section in (file.plugins[key] for key in nri_names if key in file.plugins):
            nri, nri_file = (nri if major == 2 else {}) | section, name
    disabled = {plugin for file in files.values() for plugin in file.disabled_plugins}
    addresses = [file.grpc["address"] for file in files.values() if file.grpc.get("address")]
    socket = process.flag("--address", "-a") or ["/run/containerd/containerd.sock", *addresses][-1]
    by_default = None if major is None else major >= 2
    cri_name, nri_name = [("cri", "nri"), (_CRI, _NRI), (_CRI_2, _NRI)][min(version, 3) - 1]
    return RuntimeConfig(
        process,
        list(files),
        cdi_enabled=cri.get("enable_cdi", by_default),
        cdi_dirs=msgspec.convert(cri.get("cdi_spec_dirs", _CDI_DIRS), list[str]),
        cdi_section=f'under [plugins."{cri_name}"] in {cri_file}' + ("" if files else " (with version = 2)"),
        nri_enabled=False if disabled & {"nri", _NRI} else not nri["disable"] if "disable" in nri else by_default,
        nri_fix=f'set disable = false under [plugins."{nri_name}"] in {nri_file}, keep it out of disabled_plugins',
        socket=None if disabled & {"cri", _CRI} else socket,
    )


def _read_crio(process: Process) -> RuntimeConfig:
    main = process.flag("--config", "-c") or "/etc/crio/crio.conf"
    folder = process.flag("--config-dir", "-d") or "/etc/crio/crio.conf.d"
    drop_ins = process.path(folder)
    names = [main, *(f"{folder}/{path.relative_to(drop_ins)}" for path in sorted(drop_ins.rglob("*")))]
    files = [name for name in names if process.path(name).is_file()]
    settings: dict[str, Any] = {}
    for name in files:
        tables = _toml(process, name).get("crio", {})
        settings |= {key: value for table in ("api", "runtime", "nri") for key, value in tables.get(table, {}).items()}
    flagged = [each for value in process.flags("--cdi-spec-dirs") for each in value.split(",")]
    nri_flag = process.flag("--enable-nri")
    return RuntimeConfig(
        process,
        files,
        cdi_enabled=True,
        cdi_dirs=flagged or msgspec.convert(settings.get("cdi_spec_dirs", _CDI_DIRS), list[str]),
        cdi_section=f"under [crio.runtime] in the last file of {folder}",
        nri_enabled=settings.get("enable_nri", True) if nri_flag is None else nri_flag != "false",
        nri_fix=f"set enable_nri = true under [crio.nri] in the last file of {folder}",
        socket=process.flag("--listen") or settings.get("listen", "/run/crio/crio.sock"),
    )


def normalize_run_path(path: str) -> str:
    """Spell /var/run as /run. The host has a link between the two, but a pod cannot see that link to follow it."""
    return re.sub(r"^/var/run(?=/|$)", "/run", posixpath.normpath(path))


def release_of(text: str) -> tuple[int, ...]:
    """The version in a text such as containerd://1.7.27-k3s1, as (1, 7, 27). Empty if it has none."""
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def find_runtime(processes: list[Process], reported: str, endpoint: str | None) -> RuntimeConfig:
    """`reported` is the Node's containerRuntimeVersion, and `endpoint` the kubelet's runtime socket, if known."""
    kind = reported.partition("://")[0]
    names = {"containerd": ["containerd"], "cri-o": ["crio"], "": ["containerd", "crio"]}.get(kind)
    if names is None:
        raise CannotCheck(f"the runtime is {reported}, and only containerd's and CRI-O's configs are understood")
    major = min(release[0], 2) if (release := release_of(reported)) else None
    try:
        found = [
            _read_crio(each) if each.name == "crio" else _read_containerd(each, major)
            for each in host_processes(processes, *names)
        ]
    except (OSError, ValueError, AttributeError, IndexError, msgspec.MsgspecError) as error:
        raise CannotCheck(f"the runtime's config cannot be read: {error}") from None
    # Docker and Talos each run a containerd that is not the kubelet's.
    found = [runtime for runtime in found if runtime.socket]
    if len(found) > 1 and endpoint:
        found = [
            runtime
            for runtime in found
            if normalize_run_path(runtime.socket or "") == normalize_run_path(endpoint.removeprefix("unix://"))
        ]
    if len(found) > 1:
        raise CannotCheck("several runtimes are running, and the kubelet's flags do not show which one it uses")
    if not found:
        raise CannotCheck("no containerd or CRI-O is visible in /proc; run as root on the node")
    return found[0]
