"""Keeps a container from starting before the driver's `attach` hook has finished for its pod.

The container runtime goes on without an NRI plugin that is slow or absent, so NRI alone cannot hold a container back.
Each claim's CDI file therefore has an OCI hook: a shell script that the runtime runs on the host, even when no agent
runs. The script reads the sandbox's ID from the container's state, and waits until a file of that name exists. The
agent opens the gate by creating that file, in a folder that is named after the allocation.

A script that has to wait leaves a note of its pod, because a returning agent cannot learn of it through NRI in time.
containerd's shim answers no call while a hook runs, so containerd waits out two time limits of 2 s for each such pod
before it lists any (nriPodSandbox and nriContainer in internal/cri/nri/nri_api_linux.go).

On a host without a shell there is no script, and only NRI holds containers back.
"""

import shutil
from collections.abc import Iterator

from devlet.core.record import Record
from devlet.model.edits import PLACEHOLDER, Edits, OciHook
from devlet.platform import files
from devlet.platform.root import HostRoot

SHELL = "/bin/sh"
SEARCH_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"
# The kubelet gives up on a container's start after 120 s, and gives no reason. Failing earlier lets us give one.
_WAIT_SECONDS = 100
# containerd binds each sandbox's network namespace to a file here, whose name starts with "cni-" and is never reused.
_NETNS_FOLDER = "/var/run/netns"
# The script looks for containerd's annotation and for CRI-O's. To search for the ID alone would be unsafe, because a
# pod's author could use another sandbox's ID as the pod's name. Its note is a copy of the container's state, in a file
# that is named RECORD@NAMESPACE.
_SCRIPT = """\
state=$(cat)
tries=$(($2 * 10))
pid=
case $state in *'"pid":'*) pid=${state#*'"pid":'}; pid=${pid%%[!0-9]*} ;; esac
while [ -d "$1" ]; do
  for marker in "$1"/*; do
    for key in '"io.kubernetes.cri.sandbox-id":' '"io.kubernetes.cri-o.SandboxID":'; do
      id='"'${marker##*/}'"'
      case $state in *"$key$id"* | *"$key $id"*) [ -e "$marker" ] && exit 0 ;; esac
    done
  done
  for netns in ${pid:+NETNS_FOLDER/cni-*}; do
    [ "$netns" -ef "/proc/$pid/ns/net" ] && printf %s "$state" >"${1%/*/*}/waiting/${1##*/}@${netns##*/}"
  done 2>/dev/null
  pid=
  [ $((tries -= 1)) -ge 0 ] || break
  sleep 0.1
done
printf '%s\\n' "$3" >&2
exit 1
""".replace("NETNS_FOLDER", _NETNS_FOLDER)


class ContainerStartGate:
    def __init__(self, root: HostRoot, directory: str, *, has_shell: bool = True) -> None:
        self._has_shell = has_shell
        self._host_folder = f"{directory}/attached"
        self._folder = root.path(self._host_folder)
        self.notes_folder = root.path(f"{directory}/waiting")

    def edits(self, record: Record, *, gated: bool) -> Edits | None:
        """What the gate's CDI device adds to a container, or None if the record has no such device.

        The kubelet remembers the device's name. So the device must still exist after its driver has lost `attach`.
        """
        if gated and self._has_shell:
            return Edits(oci_hooks=[self.hook(record)])
        return PLACEHOLDER if gated or (self._folder / record.id).is_dir() else None

    def hook(self, record: Record) -> OciHook:
        self.notes_folder.mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / record.id).mkdir(0o700, parents=True, exist_ok=True)
        refusal = f"claim {record.dra.claim} is not attached to this pod; 'devlet status' on the node says why"
        arguments = [f"{self._host_folder}/{record.id}", str(_WAIT_SECONDS), refusal]
        argv = [SHELL, "-c", _SCRIPT, "devlet-wait-for-attach", *arguments]
        return OciHook("createRuntime", argv, env={"PATH": SEARCH_PATH})

    def notes(self) -> Iterator[tuple[str, bytes]]:
        """For each container that has had to wait, the host path of its network namespace and its OCI state.

        A script may still be writing its note, so the state can be incomplete.
        """
        for note in self.notes_folder.glob("*@*"):
            yield f"{_NETNS_FOLDER}/{note.name.partition('@')[2]}", note.read_bytes()

    def remove_notes(self, *, record_id: str = "*", netns: str = "*") -> None:
        for note in self.notes_folder.glob(f"{record_id}@{netns.rpartition('/')[2]}"):
            note.unlink(missing_ok=True)

    def open(self, record: Record, sandbox: str) -> None:
        (self._folder / record.id).mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / record.id / sandbox).touch(0o600)

    def close(self, record: Record, sandbox: str) -> None:
        (self._folder / record.id / sandbox).unlink(missing_ok=True)

    def remove(self, record_id: str) -> None:
        shutil.rmtree(self._folder / record_id, ignore_errors=True)
        self.remove_notes(record_id=record_id)

    def record_ids(self) -> list[str]:
        return files.names_in(self._folder)
