"""Why the scheduler cannot allocate a claim. Each request is judged alone, without the claim's constraints."""

import asyncio
import difflib
import re
from collections import Counter
from collections.abc import Collection

from devlet.doctor.cluster import Cluster, Offered, limits_of, name_of
from devlet.doctor.faults import Faults, fault_findings
from devlet.doctor.limits import FREE_ONE, SEE_AGENT
from devlet.doctor.selectors import SelectorError, compile_selector
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding, ok, some

_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([^"']+)""")
_RESOURCE = re.compile(r"""\.resource\s*==\s*["']([^"']+)""")
_SEE_SLICES = "compare it with the attributes in 'kubectl get resourceslices -o yaml'"


def _expressions(holder: Object) -> list[str]:
    return [selector["cel"]["expression"] for selector in holder.get("selectors") or () if "cel" in selector]


def _most_on_a_node(devices: Collection[Offered]) -> int:
    counts = Counter(each.node for each in devices)
    return counts.pop(None, 0) + max(counts.values(), default=0)


class Requests:
    def __init__(self, cluster: Cluster, faults: Faults, pod: Object) -> None:
        self._cluster = cluster
        self._faults = faults
        self._pod = pod

    async def explain(self, about: str, request: Object) -> list[Result]:
        """Before v1beta2 a request has no `exactly`. One of several alternatives is enough."""
        results = []
        for choice in request.get("firstAvailable") or [request.get("exactly") or request]:
            found = await self._choice(about, choice)
            if all(each.result == "ok" for each in found):
                return found
            results += found
        return results

    async def _no_class(self, about: str, name: str) -> Result:
        known = [each["metadata"]["name"] for each in await self._cluster.find("deviceclasses")]
        close = difflib.get_close_matches(name, known, 1, 0.8)
        fix = "create it; 'devlet manifests' prints a class for each resource"
        problem = f"{about} names the DeviceClass {name}, which does not exist"
        return finding("class", problem, f"name {close[0]}, if that was meant; else {fix}" if close else fix)

    async def _reachable(self) -> tuple[list[Offered], list[Offered]]:
        """The devices on the nodes that the pod may use, and all of them."""
        offered = await self._cluster.offered()
        if not self._pod["spec"].get("nodeSelector"):
            return offered, offered
        nodes = {None, *(node["metadata"]["name"] for node in await self._cluster.nodes_for(self._pod))}
        return [each for each in offered if each.node in nodes], offered

    async def _choice(self, about: str, request: Object) -> list[Result]:
        name, count = request["deviceClassName"], request.get("count") or 1
        if (device_class := await self._cluster.get("deviceclasses", name)) is None:
            return [await self._no_class(about, name)]
        expressions = [(f"DeviceClass {name}", text) for text in _expressions(device_class["spec"])]
        expressions += [(about, text) for text in _expressions(request)]
        texts = [text for _, text in expressions]
        devices, everywhere = await self._reachable()

        drivers = set(_DRIVER.findall(" ".join(texts)))
        if not any(each.driver in drivers or not drivers for each in devices):
            source = some(drivers) or "any driver"
            if any(each.driver in drivers or not drivers for each in everywhere):
                problem = f"the pod's nodeSelector rules out every node that has devices of {source}"
                return [finding("resource", problem, "change the nodeSelector, or the nodes' labels")]
            absent = finding("resource", f"{about} needs a device of {source}, and none is published", SEE_AGENT)
            return await self._withdrawn(drivers, texts) or [absent]
        for owner, text in expressions:
            matches, before = compile_selector(text), devices
            try:
                devices = [each for each in devices if matches(each.driver, each.device)]
            except SelectorError as error:
                return [finding("selector", f"{owner}: {error}", f"guard it with has(), or {_SEE_SLICES}")]
            if not devices:
                problem = f"{owner}: the selector {text!r} matches none of the {len(before)} published devices"
                withdrawn = await self._withdrawn(drivers or {each.driver for each in before}, texts)
                # If it asks for no more than a resource whose devices are all withdrawn, the selector is not at fault.
                plain = withdrawn and _RESOURCE.search(text) and len(re.findall(r"device\.(?!driver)", text)) == 1
                return withdrawn if plain else [finding("selector", problem, _SEE_SLICES), *withdrawn]
        return await self._enough(about, request, count, devices, texts)

    async def _enough(
        self, about: str, request: Object, count: int, devices: list[Offered], texts: list[str]
    ) -> list[Result]:
        claimed = {} if request.get("adminAccess") else await self._cluster.claimed()
        taken = [each for each in devices if each.key in claimed and not each.device.get("allowMultipleAllocations")]
        tainted = [] if request.get("tolerations") else [each for each in devices if each.is_tainted]
        keys, everything = {each.key for each in taken}, request.get("allocationMode") == "All"
        barred = keys | {each.key for each in tainted}
        spoilt = {each.node for each in (*taken, *tainted)} if everything else set()
        if _most_on_a_node([each for each in devices if each.key not in barred and each.node not in spoilt]) >= count:
            return [ok("claim", f"{about} matches enough free devices")]
        results = await self._withdrawn({each.driver for each in devices}, texts)
        if tainted and _most_on_a_node(devices) >= count and all(each.check != "fault" for each in results):
            problem = f"{about} matches devices that have a taint: {some(each.device['name'] for each in tainted)}"
            results.append(finding("fault", problem, f"tolerate the taint, or {SEE_AGENT}"))
        if taken and (results or _most_on_a_node(devices) >= count):
            holders, wanted = some(claimed[key] for key in keys), "all" if everything else count
            problem = f"{about} needs {wanted} of the matching devices on one node, and they are held by {holders}"
            results.insert(0, finding("held", problem, FREE_ONE))
        few = f"{about} needs {count} devices, and no node has more than {_most_on_a_node(devices)} that match"
        return results or [finding("resource", few, "ask for fewer, or widen the selectors")]

    async def _withdrawn(self, drivers: Collection[str], texts: list[str]) -> list[Result]:
        """An agent withdraws or taints a device while it is faulty, or held through the Device Plugin API."""
        resources = set(_RESOURCE.findall(" ".join(texts)))

        def is_wanted(driver: str, resource: str | None) -> bool:
            return driver in drivers and (not resources or resource is None or resource in resources)

        def wanted_among(names: Collection[str]) -> bool:
            return any(is_wanted(*name.split("/", 1)) for name in names if "/" in name)

        nodes = await self._cluster.nodes_for(self._pod)
        names = {node["metadata"]["name"] for node in nodes}
        serving = [node["metadata"]["name"] for node in nodes if wanted_among(node["status"].get("capacity") or ())]
        pods = [pod for pods in await asyncio.gather(*map(self._cluster.pods_on, serving)) for pod in pods]
        results = []
        if holders := [f"pod {name_of(pod)}" for pod in pods if wanted_among(limits_of(pod))]:
            problem = f"devices of {some(drivers)} are held through the Device Plugin API by {some(holders)}"
            results.append(finding("held", problem, FREE_ONE))
        faults = [f for f in await self._faults.all() if f.node in names and is_wanted(f.driver, f.resource)]
        return results + fault_findings(faults)
