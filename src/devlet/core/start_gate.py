"""Keeps a container from starting before its sandbox is attached, even when no agent runs.

The runtime runs a hook on the host for each container that lists the claim. It is given the container's state, which
names its sandbox, and it waits for a file of that name.
"""

import shutil

from devlet.core.record import Record
from devlet.model.edits import OciHook
from devlet.platform import files
from devlet.platform.root import HostRoot

SHELL = "/bin/sh"
SEARCH_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"
# The kubelet gives up on a container's start after 120 s, with no reason.
_WAIT_SECONDS = 100
# The keys are containerd's and CRI-O's. The ID alone would not do: a pod's author may use it as the pod's name.
_SCRIPT = """\
state=$(cat)
tries=$(($2 * 10))
while [ -d "$1" ]; do
  for marker in "$1"/*; do
    for key in '"io.kubernetes.cri.sandbox-id":' '"io.kubernetes.cri-o.SandboxID":'; do
      id='"'${marker##*/}'"'
      case $state in *"$key$id"* | *"$key $id"*) [ -e "$marker" ] && exit 0 ;; esac
    done
  done
  [ $((tries -= 1)) -ge 0 ] || break
  sleep 0.1
done
printf '%s\\n' "$3" >&2
exit 1
"""


class ContainerStartGate:
    def __init__(self, root: HostRoot, directory: str) -> None:
        self._host_folder = f"{directory}/attached"
        self._folder = root.path(self._host_folder)

    def hook(self, record: Record) -> OciHook:
        (self._folder / record.id).mkdir(0o700, parents=True, exist_ok=True)
        refusal = f"claim {record.dra.claim} is not attached to this pod; 'devlet status' on the node says why"
        arguments = [f"{self._host_folder}/{record.id}", str(_WAIT_SECONDS), refusal]
        argv = [SHELL, "-c", _SCRIPT, "devlet-wait-for-attach", *arguments]
        return OciHook("createRuntime", argv, env={"PATH": SEARCH_PATH})

    def stand_in(self, record: Record) -> OciHook | None:
        """For a driver that no longer attaches: a hook that holds nothing up, if the claim was given the real one."""
        return OciHook("createRuntime", [SHELL, "-c", ":"]) if (self._folder / record.id).is_dir() else None

    def open(self, record: Record, sandbox: str) -> None:
        (self._folder / record.id).mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / record.id / sandbox).touch(0o600)

    def close(self, record: Record, sandbox: str) -> None:
        (self._folder / record.id / sandbox).unlink(missing_ok=True)

    def remove(self, record_id: str) -> None:
        shutil.rmtree(self._folder / record_id, ignore_errors=True)

    def names(self) -> list[str]:
        return files.names_in(self._folder)
