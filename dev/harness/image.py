"""Builds the project's Containerfile with buildah, and gives the image to a cluster's nodes.

The tests pull nothing from an image registry, so the base is made from this machine's Python. Like the default base, it
has a shell, pip, and a standard library without bytecode. Everything above the base is the Containerfile's own work.
"""

import ast
import configparser
import contextlib
import fcntl
import hashlib
import importlib.resources
import io
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from dev.harness.node import Node
from dev.harness.script import Argument, Unavailable

AGENT_IMAGE = "localhost/devlet:test"
BAD_IMAGE = "localhost/devlet:bad"
CHECKOUT = Path(__file__).parents[2]

_BASE_IMAGE = "localhost/devlet-base:test"
_PACKAGE_OF_PROGRAM = {"buildah": "buildah", "strip": "binutils"}

_PYTHON = Path(sys.executable).resolve()
_LEFT_OUT_OF_BASE = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.py", "EXTERNALLY-MANAGED", "config-*", "__pycache__", "*.exe"),
    *("test", "tests", "_test*", "ensurepip", "lib2to3", "idlelib", "tkinter", "_tkinter*", "turtledemo"),
)
# Wheels link to these, and a Python built for a recent C library does not, so ldd does not name them.
_LIBRARIES_FOR_WHEELS = ("libpthread.so.0", "librt.so.1", "libdl.so.2", "libgcc_s.so.1", "libstdc++.so.6")

_BREAK_EVERY_DRIVER = """
import devlet

def start(self):
    raise RuntimeError("this release is broken")

devlet.Driver.__init_subclass__ = classmethod(lambda cls: setattr(cls, "start", start))
"""

# pip reads pip.conf from this folder. It is empty in the image, and the settings are mounted there during a build.
_PIP_FOLDER = Path("/etc/xdg/pip")
_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout", "default-timeout", "retries")
_PIP_CERTIFICATES = ("cert", "client-cert")


def build_image(archive: Path) -> None:
    """Build `AGENT_IMAGE` from the checkout, unless `archive` exists. One caller builds, and the others wait."""
    with archive.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if archive.exists():
            return
        with _open_buildah(archive.parent) as buildah:
            _write_base(buildah.scratch / "base")
            buildah.build(buildah.scratch / "base", _BASE_IMAGE)
            buildah.build(CHECKOUT, AGENT_IMAGE, f"--build-arg=BASE={_BASE_IMAGE}")
            buildah.save(AGENT_IMAGE, archive)


def build_driver_image(project: Path, name: str, archive: Path, *, agent_archive: Path) -> None:
    """Build the Containerfile in `project` as the image `name`. Its argument BASE is the agent's image."""
    build_image(agent_archive)
    with _open_buildah(archive.parent) as buildah:
        buildah.run("pull", f"docker-archive:{agent_archive}")
        buildah.build(project, name, f"--build-arg=BASE={AGENT_IMAGE}")
        buildah.save(name, archive)


def load_image(nodes: Iterable[Node], archive: Path | None = None) -> int:
    """Give `AGENT_IMAGE` to the nodes, and return its size. Building it downloads the dependencies."""
    with tempfile.TemporaryDirectory(prefix="devlet-image-") as scratch:
        archive = archive or Path(scratch, "agent.tar")
        build_image(archive)
        for node in nodes:
            if AGENT_IMAGE not in node.run("ctr", "-n", "k8s.io", "images", "list", "--quiet").split():
                import_archive(node, archive)
        return archive.stat().st_size


def load_bad_image(nodes: Iterable[Node], archive: Path) -> None:
    """Give the nodes `BAD_IMAGE`, in which every driver's `start` raises. `archive` has the agent's image."""
    load_patched_image(nodes, archive, BAD_IMAGE, _BREAK_EVERY_DRIVER)


def load_patched_image(nodes: Iterable[Node], archive: Path, name: str, code: str) -> None:
    """Give the nodes the image `name`: the one in `archive`, with `code` run whenever Python starts.

    This adds a layer to the archive itself, since buildah would copy the whole image for each step.
    """

    def add(to: tarfile.TarFile, path: str, content: bytes) -> None:
        member = tarfile.TarInfo(path)
        member.size = len(content)
        to.addfile(member, io.BytesIO(content))

    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as files:
        add(files, "patch/sitecustomize.py", code.encode())
    with tempfile.TemporaryDirectory(prefix="devlet-image-") as scratch:
        patched = Path(scratch, "image.tar")
        with tarfile.open(archive) as old, tarfile.open(patched, "w") as new:
            [manifest] = json.load(old.extractfile("manifest.json") or io.BytesIO())
            config = json.load(old.extractfile(manifest["Config"]) or io.BytesIO())
            for path in manifest["Layers"]:
                new.addfile(old.getmember(path), old.extractfile(path))
            config["config"]["Env"].append("PYTHONPATH=/patch")
            config["rootfs"]["diff_ids"].append(f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}")
            config["history"].append({})
            manifest = {"Config": "config.json", "RepoTags": [name], "Layers": [*manifest["Layers"], "patch.tar"]}
            add(new, "patch.tar", layer.getvalue())
            add(new, "config.json", json.dumps(config).encode())
            add(new, "manifest.json", json.dumps([manifest]).encode())
        for node in nodes:
            import_archive(node, patched)


def import_archive(node: Node, archive: Path) -> None:
    # Without --local, containerd 2 compresses the layers, only to unpack them again.
    node.run("ctr", "-n", "k8s.io", "images", "import", "--local", archive, timeout=300)


class _Buildah:
    """Runs buildah with its storage and temporary files in `scratch`, apart from the machine's own images."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def run(self, *arguments: Argument) -> None:
        # The vfs driver works on any file system, and leaves no mount behind if a build is killed.
        storage = ["--storage-driver=vfs", f"--root={self.scratch}/storage", f"--runroot={self.scratch}/run"]
        _run("buildah", *storage, *arguments, TMPDIR=str(self.scratch))

    def build(self, context: Path, name: str, *options: str) -> None:
        # Isolation by chroot needs no container runtime, and pip uses the machine's network.
        common = ["--isolation=chroot", "--pull-never", f"--volume={self.scratch}/pip:{_PIP_FOLDER}:ro"]
        self.run("build", *common, *options, f"--file={context}/Containerfile", f"--tag={name}", context)

    def save(self, name: str, archive: Path) -> None:
        """The layers of a docker-archive are not compressed. The file appears only when it is complete."""
        self.run("push", name, f"docker-archive:{self.scratch}/image.tar:{name}")
        (self.scratch / "image.tar").rename(archive)


@contextlib.contextmanager
def _open_buildah(parent: Path) -> Iterator[_Buildah]:
    if missing := [package for program, package in _PACKAGE_OF_PROGRAM.items() if not shutil.which(program)]:
        raise Unavailable(
            f"cannot build the image without {' and '.join(missing)}: apt-get install {' '.join(missing)}"
        )
    with tempfile.TemporaryDirectory(prefix="devlet-image-", dir=parent.absolute()) as scratch:
        _write_pip_settings(Path(scratch, "pip"))
        yield _Buildah(Path(scratch))


def _run(*argv: Argument, **variables: str) -> str:
    done = subprocess.run(argv, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"cannot build the image: {' '.join(map(str, argv))} said\n{done.stdout}{done.stderr}")
    return done.stdout


def _write_pip_settings(folder: Path) -> None:
    """Write a pip.conf with which pip reaches the same package index in a build as it does on this machine."""
    listed = dict(line.split("=", 1) for line in _run(sys.executable, "-m", "pip", "config", "list").splitlines())
    # A later source overrides an earlier one, in pip's own order. The system's certificates are the default.
    machine = {"cert": os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile}
    for section in ("global", "install", ":env:"):
        for name in (*_PIP_SETTINGS, *_PIP_CERTIFICATES):
            if value := listed.get(f"{section}.{name}"):
                machine[name] = ast.literal_eval(value)

    folder.mkdir()
    settings = {name: value for name in _PIP_SETTINGS if (value := machine.get(name))}
    for name in _PIP_CERTIFICATES:
        if path := machine.get(name):
            shutil.copy(Path(path).expanduser(), folder / name)
            settings[name] = str(_PIP_FOLDER / name)
    config = configparser.RawConfigParser()
    config["global"] = settings
    with (folder / "pip.conf").open("w") as file:
        config.write(file)


def _write_base(context: Path) -> None:
    """Write the base image's files and its Containerfile."""
    root = context / "root"
    _copy_python(root)
    programs = [_PYTHON, Path("/bin/sh"), Path("/bin/rm")]
    for program in programs:
        shutil.copy2(program, _inside(root, program))
    _copy_libraries(root, programs)
    _inside(root, _PIP_FOLDER).mkdir()
    (root / "tmp").mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    # pip puts commands beside the interpreter, or with Debian's Python in /usr/local/bin.
    environment = f"PATH=/usr/local/bin:{_PYTHON.parent}:/bin LANG=C.UTF-8"
    (context / "Containerfile").write_text(f"FROM scratch\nCOPY root /\nENV {environment}\n")


def _inside(root: Path, path: Path) -> Path:
    place = root / path.relative_to("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _copy_python(root: Path) -> None:
    """Copy the standard library and pip. The library keeps its path, so that the interpreter finds it."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    shutil.copytree(library, _inside(root, library), ignore=_LEFT_OUT_OF_BASE)
    # The interpreter is asked, because this process would name the folder of its virtual environment.
    packages = Path(_run(_PYTHON, "-I", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    shutil.copytree(str(importlib.resources.files("pip")), _inside(root, packages / "pip"), ignore=_LEFT_OUT_OF_BASE)

    for name in ("python", "python3"):
        _inside(root, Path("/usr/local/bin", name)).symlink_to(_PYTHON)
    pip = _inside(root, Path("/usr/local/bin/pip"))
    # With -B, pip's own bytecode stays out of the image. pip still compiles what it installs.
    pip.write_text(f'#!/bin/sh\nexec {_PYTHON} -B -m pip "$@"\n')
    pip.chmod(0o755)


def _copy_libraries(root: Path, programs: Iterable[Path]) -> None:
    modules = list(root.rglob("*.so"))
    paths = {Path(path) for path in re.findall(r"(/\S+) \(0x", _run("ldd", *programs, *modules))}
    [libc] = (path for path in paths if path.name == "libc.so.6")
    paths |= {libc.with_name(name) for name in _LIBRARIES_FOR_WHEELS}
    copies = [shutil.copy2(path, _inside(root, path)) for path in paths if not path.is_relative_to(root)]
    # In a Python built from source, debugging symbols are a third of the base.
    _run("strip", "--strip-debug", *modules, *copies)
