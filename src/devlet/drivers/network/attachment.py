"""Adds one allocation's interfaces to one pod's sandbox with CNI, and removes them again.

Every CNI ADD must be followed by a DEL with the same config, even after a crash or an edit of the driver's config.
So `sandbox.state`, which the agent stores on disk, has a step for each device from before its ADD until after its DEL.
A step has these keys, whose spelling must not change:

- `chain`, `capabilities` and `parent`: the CNI config that was run, its arguments, and the host interface under it.
- `name`: the interface's name in the pod.
- `result`: what ADD returned. With `leaving` set, the result is no longer trusted and a DEL is due.
- `failure`: the `index` of the plugin that failed in ADD, and what it `said`. That is false if it was killed.
"""

import logging
import re
from dataclasses import replace

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.chains import Json, has_check, without_ipam
from devlet.drivers.network.cni import Call, Cni, PluginError
from devlet.drivers.network.garbage import without_gc
from devlet.drivers.network.interface_names import InterfaceNames
from devlet.drivers.network.plans import HOST_DEVICE
from devlet.drivers.network.results import unmet_request

log = logging.getLogger(__name__)


class NetworkAttachment:
    def __init__(self, host: devlet.Host, cni: Cni, names: InterfaceNames, sandbox: devlet.Sandbox) -> None:
        self._host = host
        self._cni = cni
        self._names = names
        self._sandbox = sandbox
        self._steps = sandbox.state

    def _call(self, step: Json) -> Call:
        sandbox = self._sandbox
        args = {
            "K8S_POD_NAMESPACE": sandbox.pod_namespace,
            "K8S_POD_NAME": sandbox.pod_name,
            "K8S_POD_UID": sandbox.pod_uid,
            "K8S_POD_INFRA_CONTAINER_ID": sandbox.id,
        }
        return Call(
            chain=step["chain"],
            container=sandbox.id,
            netns=sandbox.netns,
            interface=step["name"],
            # CNI_ARGS cannot escape ';' or '=', so a value with other than these characters is left out.
            args={key: value for key, value in args.items() if re.fullmatch("[A-Za-z0-9_.-]+", value)},
            capabilities=step["capabilities"],
        )

    def _names_in_use(self) -> set[str]:
        return {step["name"] for step in self._steps.values()}

    def is_intact(self, id: str) -> bool:
        """Whether an earlier ADD for the device is still in effect, so that it need not be run again."""
        step = self._steps.get(id)
        if not step or "result" not in step or step.get("leaving"):
            return False
        if not has_check(step["chain"]):
            return step["name"] in self._names.present()
        try:
            self._cni.check(self._call(step), step["result"])
        except PluginError as error:
            log.warning("%s failed its CNI check and is added again: %s", step["name"], error)
            return False
        return True

    def reserve(self, wanted: str | None) -> str:
        return self._names.reserve(wanted, self._names_in_use())

    def add(self, id: str, name: str, plan: Json) -> None:
        """Run ADD. If that fails or ignores what the claim asked for, undo it and raise."""
        self._steps[id] = step = {**plan, "name": name}
        try:
            with without_gc(self._host, step["chain"]):
                result = self._cni.add(self._call(step))
        except PluginError as error:
            self._steps[id] = {**step, "failure": {"index": error.index, "said": error.answered and error.said}}
            reason, final = str(error), error.final
        else:
            unmet = unmet_request(result, name, step["capabilities"])
            self._steps[id] = {**step, "result": result, "leaving": bool(unmet)}
            if not unmet:
                return
            reason, final = unmet, True
        try:
            self.remove(id)
        except devlet.NotYet as error:
            raise devlet.NotYet(f"{reason}; it is not undone yet, as {error}") from None
        raise devlet.Rejected(reason) if final else devlet.NotYet(reason)

    def remove(self, id: str) -> None:
        if step := self._steps.get(id):
            if "result" in step and not step.get("leaving"):
                step["leaving"] = True  # An interface that is half deleted might still pass a CHECK.
            try:
                with without_gc(self._host, step["chain"]):
                    for index in reversed(range(len(step["chain"]["plugins"]))):
                        self._delete(step, index)
            except PluginError as error:
                said = step.get("failure", {}).get("said")
                raise devlet.NotYet(f"{error}, after ADD failed: {said}" if said else str(error)) from None
            del self._steps[id]
        # An interface that has no step, because the ledger was lost, stays reserved. GC would free its address.
        self._names.keep_only(self._names_in_use() | self._names.present())

    def remove_all(self) -> None:
        for id in reversed(list(self._steps)):
            self.remove(id)
        self._names.keep_only(set())

    def _delete(self, step: Json, index: int) -> None:
        call = self._call(step)
        # Once its interface has gone, the plugin host-device fails every DEL. If the namespace has gone too, it
        # succeeds but frees no address. So it is skipped then, and its IPAM plugin is called directly.
        is_host_device = step["chain"]["plugins"][index]["type"] == HOST_DEVICE
        if not is_host_device or step["name"] in self._names.present():
            try:
                return self._cni.delete(call, index, step.get("result"))
            except PluginError as error:
                if not _has_nothing_to_undo(step, index, error):
                    raise
            if is_host_device:  # A wrong IPAM config must not keep the node's interface in the pod.
                self._cni.delete(replace(call, chain=without_ipam(call.chain)), index, None)
        try:
            self._cni.free_addresses(call, index)
        except PluginError as error:
            if not (error.answered and _did_not_add(step, index)):
                raise


def _did_not_add(step: Json, index: int) -> bool:
    """Whether ADD certainly left nothing behind in the plugin at `index`: it refused, or was never run."""
    failure = step.get("failure")
    return bool(failure and (index > failure["index"] or (index == failure["index"] and failure["said"])))


def _has_nothing_to_undo(step: Json, index: int, error: PluginError) -> bool:
    """Whether a failed DEL can be ignored.

    Plugins refuse a DEL for the same reason that made them refuse the ADD. macvlan also refuses a DEL once its parent
    interface has gone.
    """
    if _did_not_add(step, index) and (index > step["failure"]["index"] or error.said == step["failure"]["said"]):
        return True
    parent = step["parent"]
    return bool(parent) and index == 0 and error.answered and all(parent not in link.names for link in netlink.links())
