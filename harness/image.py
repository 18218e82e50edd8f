"""The Containerfile's image, made with no engine or registry: this machine's Python, and devlet from its wheel."""

import fcntl
import hashlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from harness.node import Node
from harness.script import Argument

AGENT_IMAGE = "localhost/devlet:test"
CHECKOUT = Path(__file__).parent.parent

_PYTHON = Path(sys.executable).resolve()
_PACKAGES = Path("/opt/devlet")
_UNUSED = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.py", "config-*", "*.opt-?.pyc", "ensurepip", "lib2to3"),
    *("test", "tests", "_test*", "idlelib", "tkinter", "_tkinter*", "turtledemo"),
)


def build_image(archive: Path) -> None:
    """Build `AGENT_IMAGE` from the checkout, unless `archive` exists. One caller builds, and the others wait."""
    with archive.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if archive.exists():
            return
        with tempfile.TemporaryDirectory(prefix="devlet-image-", dir=archive.parent) as scratch:
            folder = Path(scratch)
            root = folder / "root"
            _install_devlet(root, folder)
            _copy_python(root)
            _copy_libraries(root)
            _pack(root, folder).rename(archive)


def load_image(nodes: Iterable[Node], archive: Path | None = None) -> int:
    """Give `AGENT_IMAGE` to the nodes, and return its size. Building it downloads the dependencies."""
    with tempfile.TemporaryDirectory(prefix="devlet-image-") as scratch:
        archive = archive or Path(scratch, "agent.tar")
        build_image(archive)
        for node in nodes:
            if AGENT_IMAGE not in node.run("ctr", "-n", "k8s.io", "images", "list", "--quiet").split():
                # Without --local, containerd 2 compresses the layer, only to unpack it again.
                node.run("ctr", "-n", "k8s.io", "images", "import", "--local", archive, timeout=300)
        return archive.stat().st_size


def _run(*argv: Argument) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"cannot build the image: {' '.join(map(str, argv))} said\n{done.stdout}{done.stderr}")
    return done.stdout


def _inside(root: Path, path: Path) -> Path:
    place = root / path.relative_to("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _install_devlet(root: Path, scratch: Path) -> None:
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    _run(*pip, "wheel", "--no-deps", "--wheel-dir", scratch, CHECKOUT)
    packages = _inside(root, _PACKAGES)
    _run(*pip, "install", "--only-binary=:all:", "--compile", "--target", packages, *scratch.glob("*.whl"))
    # pip names the interpreter that ran it, and that environment is not in the image.
    command = packages / "bin/devlet"
    command.write_text(f"#!{_PYTHON}\n" + command.read_text().partition("\n")[2])


def _copy_python(root: Path) -> None:
    """Everything keeps its path, so that the interpreter finds its parts."""
    shutil.copy2(_PYTHON, _inside(root, _PYTHON))
    library = Path(sysconfig.get_path("stdlib")).resolve()
    shutil.copytree(library, _inside(root, library), ignore=_UNUSED)
    # The root file system is read-only in a pod, so what is not compiled now is compiled at every start.
    _run(sys.executable, "-m", "compileall", "-q", _inside(root, library))


def _copy_libraries(root: Path) -> None:
    listed = _run("ldd", _PYTHON, *root.rglob("*.so"))
    paths = {Path(path) for path in re.findall(r"(/\S+) \(0x", listed)}
    # The C library loads this one when a thread exits, so ldd does not name it.
    paths |= {extra for path in paths if path.name == "libc.so.6" for extra in path.parent.glob("libgcc_s.so.1")}
    for path in paths:
        if not path.is_relative_to(root):
            shutil.copy2(path, _inside(root, path))


def _pack(root: Path, folder: Path) -> Path:
    (root / "tmp").mkdir(exist_ok=True)
    _run("tar", "-C", root, "-cf", folder / "layer.tar", ".")
    with (folder / "layer.tar").open("rb") as layer:
        digest = hashlib.file_digest(layer, "sha256").hexdigest()
    config = {
        "architecture": _run("dpkg", "--print-architecture").strip(),
        "os": "linux",
        "config": {
            "Env": [f"PATH={_PACKAGES}/bin", f"PYTHONPATH={_PACKAGES}", "LANG=C.UTF-8"],
            "Entrypoint": ["devlet"],
            "Cmd": ["--help"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [AGENT_IMAGE], "Layers": ["layer.tar"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(folder / "image.tar", "w") as archive:
        for name in ("manifest.json", "config.json", "layer.tar"):
            archive.add(folder / name, name)
    return folder / "image.tar"
