"""What the running container runtime's config says of CDI and NRI."""

import posixpath
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from devlet.doctor.processes import Process, named
from devlet.model.doctor import CannotCheck

_CDI_DIRS = ["/etc/cdi", "/var/run/cdi"]
_CRI, _CRI_2, _NRI = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime", "io.containerd.nri.v1.nri"
# k3s blanks its containerd's command line.
_K3S_CONFIG = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"


@dataclass(frozen=True)
class Runtime:
    process: Process
    files: list[str]
    cdi: bool | None
    """None if that depends on a release that is not known."""
    cdi_dirs: list[str]
    cdi_place: str
    """The section and file in which to change these."""
    nri: bool | None
    nri_fix: str
    socket: str | None
    """None if it serves no kubelet."""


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
    for name in pending:  # it grows, breadth first as containerd reads them
        file = msgspec.convert(_toml(process, name), _ContainerdFile)
        yield name, file
        for pattern in file.imports:
            folder, last = posixpath.split(posixpath.normpath(posixpath.join(posixpath.dirname(name), pattern)))
            if "*" in folder:
                raise CannotCheck(f"{name} imports {pattern}, and a pattern for folders is not followed")
            matches = sorted(path.name for path in process.path(folder).glob(last)) if "*" in last else [last]
            pending += [path for match in matches if (path := posixpath.join(folder, match)) not in pending]


def _containerd(process: Process, major: int | None) -> Runtime:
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
        own = min(file.version or version, 3) if major == 2 else min(version, 2)
        # A section under another version's name is ignored, though 2.x migrates the older names.
        cri_names = [["cri"], [_CRI], []][own - 1] if major != 2 else ["cri", _CRI, _CRI_2][own - 1 :]
        nri_names = [["nri"], [_NRI]][own - 1] if major != 2 else ["nri", _NRI][min(own, 2) - 1 :]
        # Before 2.0, an import replaces a plugin's whole section.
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
    return Runtime(
        process,
        list(files),
        cdi=cri.get("enable_cdi", by_default),
        cdi_dirs=msgspec.convert(cri.get("cdi_spec_dirs", _CDI_DIRS), list[str]),
        cdi_place=f'under [plugins."{cri_name}"] in {cri_file}' + ("" if files else " (with version = 2)"),
        nri=False if disabled & {"nri", _NRI} else not nri["disable"] if "disable" in nri else by_default,
        nri_fix=f'set disable = false under [plugins."{nri_name}"] in {nri_file}, keep it out of disabled_plugins',
        socket=None if disabled & {"cri", _CRI} else socket,
    )


def _crio(process: Process) -> Runtime:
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
    return Runtime(
        process,
        files,
        cdi=True,
        cdi_dirs=flagged or msgspec.convert(settings.get("cdi_spec_dirs", _CDI_DIRS), list[str]),
        cdi_place=f"under [crio.runtime] in the last file of {folder}",
        nri=settings.get("enable_nri", True) if nri_flag is None else nri_flag != "false",
        nri_fix=f"set enable_nri = true under [crio.nri] in the last file of {folder}",
        socket=process.flag("--listen") or settings.get("listen", "/run/crio/crio.sock"),
    )


def plain(path: str) -> str:
    """One spelling for a path under /run. In a pod, the host's link from /var/run is not there to follow."""
    return re.sub(r"^/var/run(?=/|$)", "/run", posixpath.normpath(path))


def release_of(text: str) -> tuple[int, ...]:
    """The numbers of a text such as containerd://1.7.27-k3s1. Empty if it has none."""
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def find_runtime(processes: list[Process], reported: str, endpoint: str | None) -> Runtime:
    """`reported` is the Node's containerRuntimeVersion, and `endpoint` the kubelet's, where they are known."""
    kind = reported.partition("://")[0]
    names = {"containerd": ["containerd"], "cri-o": ["crio"], "": ["containerd", "crio"]}.get(kind)
    if names is None:
        raise CannotCheck(f"the runtime is {reported}, and only containerd's and CRI-O's configs are understood")
    major = min(release[0], 2) if (release := release_of(reported)) else None
    try:
        found = [_crio(each) if each.name == "crio" else _containerd(each, major) for each in named(processes, *names)]
    except (OSError, ValueError, AttributeError, IndexError, msgspec.MsgspecError) as error:
        raise CannotCheck(f"the runtime's config cannot be read: {error}") from None
    # Docker and Talos each run a containerd that is not the kubelet's.
    found = [runtime for runtime in found if runtime.socket]
    if len(found) > 1 and endpoint:
        found = [runtime for runtime in found if plain(runtime.socket or "") == plain(endpoint.removeprefix("unix://"))]
    if len(found) > 1:
        raise CannotCheck("several runtimes are running, and the kubelet's flags do not show which is its own")
    if not found:
        raise CannotCheck("no containerd or CRI-O shows in /proc; run as root on the node")
    return found[0]
