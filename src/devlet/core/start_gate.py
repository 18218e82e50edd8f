"""Keeps a container from starting before the driver's `attach` hook has finished for its pod.

The container runtime goes on without an NRI plugin that is slow or absent, so NRI alone cannot hold a container back.
Each claim's CDI file therefore has an OCI hook: a shell script that the runtime runs on the host, even when no agent
runs. The script reads the sandbox's ID from the container's state, and waits until a file of that name exists. The
agent opens the gate by creating that file, in a folder that is named after the allocation.
"""

import shutil

from devlet.core.record import Record
from devlet.model.edits import OciHook
from devlet.platform import files
from devlet.platform.root import HostRoot

SHELL = "/bin/sh"
SEARCH_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"
# The kubelet gives up on a container's start after 120 s, and gives no reason. Failing earlier lets us give one.
_WAIT_SECONDS = 100
# The script looks for containerd's annotation and for CRI-O's. To search for the ID alone would be unsafe, because a
# pod's author could use another sandbox's ID as the pod's name.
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
        """A hook that does nothing, for a claim that got the real one before its driver lost `attach`.

        The kubelet remembers the name of the hook's CDI device, so that device must still exist.
        """
        return OciHook("createRuntime", [SHELL, "-c", ":"]) if (self._folder / record.id).is_dir() else None

    def open(self, record: Record, sandbox: str) -> None:
        (self._folder / record.id).mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / record.id / sandbox).touch(0o600)

    def close(self, record: Record, sandbox: str) -> None:
        (self._folder / record.id / sandbox).unlink(missing_ok=True)

    def remove(self, record_id: str) -> None:
        shutil.rmtree(self._folder / record_id, ignore_errors=True)

    def record_ids(self) -> list[str]:
        return files.names_in(self._folder)
