"""Decides which NVIDIA GPUs are faulty, and remembers that for the rest of the boot.

NVML reports an XID once, and a GPU that has had a fatal one usually goes on answering. So an answer is no proof of
recovery, and neither is a driver that has never asked for a recovery action. A fault ends in one of these ways:

- The GPU was lost, or the driver asked for a reset. Now the GPU answers, and the driver asks for nothing.
- The node reboots.
- An operator deletes the fault's file.
"""

import contextlib
import logging
import threading
from typing import Literal

import msgspec
import pynvml

from devlet.model.driver import Host
from devlet.platform.files import ensure_content, names_in
from devlet.platform.root import boot_id

log = logging.getLogger(__name__)

# A pod's own bug causes these. They are the ones that NVIDIA's device plugin ignores (internal/rm/health.go).
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
# A row was remapped, single-bit errors are frequent, a memory error was contained, and the recovery action has changed.
# These are fatal only if the driver asks for a recovery action, or is too old to say.
_CONTAINED_XIDS = frozenset({63, 92, 94, 154})
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION and nvmlDeviceGpuRecoveryAction_t in nvml.h.
_RECOVERY_FIELD = 230
_HARMLESS_ACTIONS = (None, 0, 5)  # 5 concerns an IMEX domain, and not the GPU.
_RESET_ACTIONS, _REBOOT_ACTIONS = (1, 4, 6), (2, 7)
_PREFIX = "nvidia-fault-"

Needs = Literal["unknown", "reset", "reboot"]


class _Fault(msgspec.Struct, frozen=True):
    boot: str
    cause: str
    needs: Needs = "unknown"


def recovery_action(handle: object) -> int | None:
    """What the driver wants done to the GPU, or None if it is too old to say. It must run inside `Library.call`."""
    try:
        [field] = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_FIELD])
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_InvalidArgument):
        return None
    if field.nvmlReturn in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT):
        return None
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return int(field.value.uiVal)


class Health:
    """The faults by PCI address, because a lost GPU cannot tell its UUID. Safe to call from any thread."""

    def __init__(self, host: Host, *, read_only: bool) -> None:
        self._host, self._read_only = host, read_only
        self._boot = boot_id(host)
        self._directory = host.directory
        self._lock = threading.Lock()
        self._faults: dict[str, _Fault] = {}
        self._unsaved: set[str] = set()
        self._actions: dict[str, int | None] = {}

    def _file(self, address: str) -> str:
        return f"{self._directory}/{_PREFIX}{address}"

    def _set(self, address: str, fault: _Fault | None) -> None:
        if fault == self._faults.get(address) and address not in self._unsaved:
            return
        if fault:
            self._faults[address] = fault
        else:
            self._faults.pop(address, None)
        first_try = address not in self._unsaved
        self._unsaved.add(address)
        if self._read_only:
            return
        try:
            # Nothing is synced, because a crash of the kernel ends the fault anyway.
            if fault:
                ensure_content(self._host.path(self._file(address)), msgspec.json.encode(fault))
            else:
                self._host.path(self._file(address)).unlink(missing_ok=True)
            self._unsaved.discard(address)
        except OSError as error:
            if first_try:
                log.warning("the health of GPU %s cannot be saved yet: %s", address, error)

    def reload(self) -> None:
        """Read the files, which an operator or an earlier agent may have changed. Retry the writes that have failed."""
        with self._lock:
            for address in list(self._unsaved):
                self._set(address, self._faults.get(address))
            faults = {address: fault for address, fault in self._faults.items() if address in self._unsaved}
            for name in names_in(self._host.path(self._directory)):
                address = name.removeprefix(_PREFIX)
                if address != name and address[-1:].isdigit() and address not in self._unsaved:
                    with contextlib.suppress(FileNotFoundError):
                        faults[address] = self._read(address)
            self._faults = {address: fault for address, fault in faults.items() if fault.boot == self._boot}

    def _read(self, address: str) -> _Fault:
        content = self._host.path(self._file(address)).read_bytes()
        if not content.strip(b"\0"):  # A power cut leaves this of a file that was not synced, and has ended the fault.
            return _Fault("an earlier boot", "")
        try:
            return msgspec.json.decode(content, type=_Fault)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._faults.pop(address, None)
            # It is written again with this boot's ID, so that the next reboot ends it.
            self._set(address, fault := _Fault(self._boot, "the GPU has had a fault, whose record is damaged"))
            return fault

    def _worsen(self, address: str, cause: str, needs: Needs) -> None:
        """The first cause is kept, as the later ones usually follow from it."""
        old = self._faults.get(address) or _Fault(self._boot, cause)
        self._set(address, _Fault(self._boot, old.cause, "reboot" if old.needs == "reboot" else needs))

    def saw_xid(self, address: str, xid: int) -> None:
        with self._lock:
            if xid not in APPLICATION_XIDS and (xid not in _CONTAINED_XIDS or self._actions.get(address) is None):
                # "unknown" also keeps a reading from before this XID from passing as proof of recovery.
                self._worsen(address, f"the GPU reported XID {xid}", "unknown")

    def saw_error(self, address: str, code: int) -> None:
        with self._lock:
            if code == pynvml.NVML_ERROR_GPU_IS_LOST:
                self._worsen(address, "the GPU has fallen off the bus", "reset")
            elif code == pynvml.NVML_ERROR_RESET_REQUIRED:
                self._worsen(address, "the GPU's driver asks for a reset", "reset")

    def saw_answer(self, address: str, action: int | None) -> None:
        """The GPU has answered every call, with this recovery action."""
        with self._lock:
            self._actions[address] = action
            if action in _REBOOT_ACTIONS:
                self._worsen(address, "the GPU's driver asks for a reboot", "reboot")
            elif action in _RESET_ACTIONS:
                self._worsen(address, "the GPU's driver asks for a reset", "reset")
            elif action in _HARMLESS_ACTIONS and (fault := self._faults.get(address)) and fault.needs == "reset":
                self._set(address, None)

    def fault(self, address: str) -> str | None:
        if fault := self._faults.get(address):
            fixes = {
                "unknown": f"reboot the node, or reset the GPU and delete {self._file(address)}",
                "reset": "reset the GPU or reboot the node",
                "reboot": "reboot the node",
            }
            return f"{fault.cause}; {fixes[fault.needs]}"
        if (action := self._actions.get(address)) not in _HARMLESS_ACTIONS:
            return f"the GPU's driver asks for recovery action {action}; see `nvidia-smi -q`"
        return None
