"""Finds the pods whose containers wait in the start gate, so that they are attached before NRI has listed them.

The start gate is the OCI hook that holds a container back until its claim is attached. Each pod that waits there delays
containerd's list of pods by 4 s, and the gate gives up after 100 s. So the agent reads the notes that the gates leave.
Each pod that it attaches leaves the gate, and delays the list no longer.
"""

import contextlib
from collections.abc import Callable, Iterator

import msgspec

from devlet.core.attaching import AttachRunner
from devlet.core.start_gate import ContainerStartGate
from devlet.platform.folders import FolderEvents
from devlet.runtime.nri import PodSandbox


class _OciState(msgspec.Struct):
    annotations: dict[str, str]


def _sandbox(netns: str, state: bytes) -> PodSandbox | None:
    """containerd sets these annotations last, so a pod's author cannot (DefaultCRIAnnotations in internal/cri).

    CRI-O passes on whatever annotations a pod has. There they could name another pod, and so get its claims.
    """
    try:
        annotations = msgspec.json.decode(state, type=_OciState).annotations
        id, namespace, name, uid = (
            annotations[f"io.kubernetes.cri.sandbox-{key}"] for key in ("id", "namespace", "name", "uid")
        )
    except (ValueError, KeyError):
        return None
    return None if "io.kubernetes.cri-o.SandboxID" in annotations else PodSandbox(id, namespace, name, uid, netns)


class WaitingPods:
    def __init__(self, gate: ContainerStartGate, runner: AttachRunner) -> None:
        self._gate = gate
        self._runner = runner

    @contextlib.contextmanager
    def following(self, folders: FolderEvents, on_waiting: Callable[[PodSandbox], None]) -> Iterator[None]:
        """Calls `on_waiting` once for each live sandbox that has a note, now or later."""
        reported: set[PodSandbox] = set()

        def report(_: str | None = None) -> None:
            nonlocal reported
            with contextlib.suppress(OSError):  # NRI lists these pods too, only later.
                before, reported = reported, set(self._sandboxes())
                for sandbox in reported - before:
                    on_waiting(sandbox)

        with folders.subscribe([self._gate.notes_folder], report, writes=True):
            report()
            yield

    def _sandboxes(self) -> Iterator[PodSandbox]:
        for netns, state in list(self._gate.notes()):
            if not self._runner.inode(netns):  # The sandbox has stopped, or the agent cannot tell.
                self._gate.remove_notes(netns=netns)
            elif sandbox := _sandbox(netns, state):
                yield sandbox
