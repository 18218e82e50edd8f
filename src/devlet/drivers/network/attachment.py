"""One allocation's interfaces in one sandbox, with the notes that let DEL run after a crash or a config edit.

`sandbox.state` has a step for each device, from before its ADD until after its DEL: the plan that was run, the
interface's `name`, and then either ADD's `result` or its `failure`.
"""

import logging
import re
from dataclasses import replace

import devlet
from devlet.drivers.network import netlink
from devlet.drivers.network.chains import Json, has_check, without_ipam
from devlet.drivers.network.cni import Call, Cni, PluginError
from devlet.drivers.network.interface_names import InterfaceNames
from devlet.drivers.network.plans import HOST_DEVICE
from devlet.drivers.network.results import ignored

log = logging.getLogger(__name__)


class NetworkAttachment:
    def __init__(self, cni: Cni, names: InterfaceNames, sandbox: devlet.Sandbox) -> None:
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
            # CNI_ARGS has no escapes.
            args={key: value for key, value in args.items() if re.fullmatch("[A-Za-z0-9_.-]+", value)},
            capabilities=step["capabilities"],
        )

    def _in_use(self) -> set[str]:
        return {step["name"] for step in self._steps.values()}

    def is_sound(self, id: str) -> bool:
        """Whether an earlier ADD can stand."""
        step = self._steps.get(id)
        if not step or "result" not in step or step.get("leaving"):
            return False
        if not has_check(step["chain"]):
            return step["name"] in self._names.present()
        try:
            self._cni.check(self._call(step), step["result"])
        except PluginError as error:
            log.warning("%s is made again: %s", step["name"], error)
            return False
        return True

    def reserve(self, wanted: str | None) -> str:
        return self._names.reserve(wanted, self._in_use())

    def add(self, id: str, name: str, plan: Json) -> None:
        self._steps[id] = step = {**plan, "name": name}
        try:
            result = self._cni.add(self._call(step))
        except PluginError as error:
            self._steps[id] = {**step, "failure": {"index": error.index, "said": error.answered and error.said}}
            reason, final = str(error), error.final
        else:
            unmet = ignored(result, name, step["capabilities"])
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
                step["leaving"] = True  # half of a DEL may pass a CHECK
            try:
                for index in reversed(range(len(step["chain"]["plugins"]))):
                    self._delete(step, index)
            except PluginError as error:
                said = step.get("failure", {}).get("said")
                raise devlet.NotYet(f"{error}, after ADD failed: {said}" if said else str(error)) from None
            del self._steps[id]
        self._names.keep_only(self._in_use())

    def remove_all(self) -> None:
        for id in reversed(list(self._steps)):
            self.remove(id)
        self._names.keep_only(set())

    def _delete(self, step: Json, index: int) -> None:
        call = self._call(step)
        # With its interface gone, host-device fails for ever, or frees no address if the namespace has gone too.
        moves = step["chain"]["plugins"][index]["type"] == HOST_DEVICE
        if not moves or step["name"] in self._names.present():
            try:
                return self._cni.delete(call, index, step.get("result"))
            except PluginError as error:
                if not _has_nothing_to_undo(step, index, error):
                    raise
            if moves:  # a wrong IPAM config must not keep the node's interface in the pod
                self._cni.delete(replace(call, chain=without_ipam(call.chain)), index, None)
        try:
            self._cni.free_addresses(call, index)
        except PluginError as error:
            if not (error.answered and _did_not_add(step, index)):
                raise


def _did_not_add(step: Json, index: int) -> bool:
    failure = step.get("failure")
    return bool(failure and (index > failure["index"] or (index == failure["index"] and failure["said"])))


def _has_nothing_to_undo(step: Json, index: int, error: PluginError) -> bool:
    """Plugins refuse a DEL for what made them refuse the ADD, and macvlan refuses one once its parent has gone."""
    if _did_not_add(step, index) and (index > step["failure"]["index"] or error.said == step["failure"]["said"]):
        return True
    parent = step["parent"]
    return bool(parent) and index == 0 and error.answered and all(parent not in link.names for link in netlink.links())
