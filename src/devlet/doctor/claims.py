"""Why the scheduler cannot allocate one request of a ResourceClaim.

The check repeats the scheduler's steps and reports the first that leaves no device: the DeviceClass must exist, its
driver must publish devices on a node that the pod may use, each CEL selector must match, and enough of the matches
must be free and untainted on one node. Each request is judged alone, so a claim's constraints and competition between
its requests are not checked.
"""

import asyncio
import difflib
import re
from collections import Counter
from collections.abc import Collection

from devlet.doctor.cluster import ClusterReader, PublishedDevice, extended_resources, namespaced_name
from devlet.doctor.faults import FaultFinder, fault_findings
from devlet.doctor.limits import CHECK_THE_NODE, FREE_A_DEVICE
from devlet.doctor.selectors import SelectorError, compile_selector
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding, ok
from devlet.model.names import short_list

# These find the driver and the devlet resource that a selector asks for, in its usual spelling.
_DRIVER = re.compile(r"""device\.driver\s*==\s*["']([^"']+)""")
_RESOURCE = re.compile(r"""\.resource\s*==\s*["']([^"']+)""")
_SEE_SLICES = "compare the selector with the attributes in 'kubectl get resourceslices -o yaml'"


def _expressions(class_or_request: Object) -> list[str]:
    return [selector["cel"]["expression"] for selector in class_or_request.get("selectors") or () if "cel" in selector]


def _most_on_a_node(devices: Collection[PublishedDevice]) -> int:
    """The most of these that any one node can reach. A device with no node counts for every node."""
    counts = Counter(each.node for each in devices)
    return counts.pop(None, 0) + max(counts.values(), default=0)


class RequestChecker:
    def __init__(self, cluster: ClusterReader, faults: FaultFinder, pod: Object) -> None:
        self._cluster = cluster
        self._faults = faults
        self._pod = pod

    async def explain(self, subject: str, request: Object) -> list[Result]:
        """`subject` names the request in messages. One of a request's `firstAvailable` alternatives is enough."""
        results = []
        # Before v1beta2, a request has its fields directly on it, and no `exactly`.
        for choice in request.get("firstAvailable") or [request.get("exactly") or request]:
            found = await self._explain_alternative(subject, choice)
            if all(each.result == "ok" for each in found):
                return found
            results += found
        return results

    async def _missing_class(self, subject: str, name: str) -> Result:
        known = [each["metadata"]["name"] for each in await self._cluster.find("deviceclasses")]
        close = difflib.get_close_matches(name, known, 1, 0.8)
        fix = "create the class; 'devlet manifests' prints one for each resource"
        problem = f"{subject} names the DeviceClass {name}, which does not exist"
        return finding("class", problem, f"did you mean {close[0]}? If not, {fix}" if close else fix)

    async def _candidate_devices(self) -> tuple[list[PublishedDevice], list[PublishedDevice]]:
        """The published devices on the nodes that the pod may use, and those of the whole cluster."""
        published = await self._cluster.published_devices()
        if not self._pod["spec"].get("nodeSelector"):
            return published, published
        nodes = {None, *(node["metadata"]["name"] for node in await self._cluster.candidate_nodes(self._pod))}
        return [each for each in published if each.node in nodes], published

    async def _explain_alternative(self, subject: str, request: Object) -> list[Result]:
        name, count = request["deviceClassName"], request.get("count") or 1
        if (device_class := await self._cluster.get("deviceclasses", name)) is None:
            return [await self._missing_class(subject, name)]
        expressions = [(f"DeviceClass {name}", text) for text in _expressions(device_class["spec"])]
        expressions += [(subject, text) for text in _expressions(request)]
        texts = [text for _, text in expressions]
        devices, everywhere = await self._candidate_devices()

        drivers = set(_DRIVER.findall(" ".join(texts)))
        if not any(each.driver in drivers or not drivers for each in devices):
            source = short_list(drivers) or "any driver"
            if any(each.driver in drivers or not drivers for each in everywhere):
                problem = f"the pod's nodeSelector rules out every node that has devices of {source}"
                return [finding("resource", problem, "change the nodeSelector, or the nodes' labels")]
            absent = finding("resource", f"{subject} needs a device of {source}, and none is published", CHECK_THE_NODE)
            return await self._explain_withdrawn(drivers, texts) or [absent]
        for owner, text in expressions:
            matches, before = compile_selector(text), devices
            try:
                devices = [each for each in devices if matches(each.driver, each.device)]
            except SelectorError as error:
                return [finding("selector", f"{owner}: {error}", f"guard the attribute with has(), or {_SEE_SLICES}")]
            if not devices:
                problem = f"{owner}: the selector {text!r} matches none of the {len(before)} published devices"
                withdrawn = await self._explain_withdrawn(drivers or {each.driver for each in before}, texts)
                # A selector that only names a resource is not at fault if that resource's devices are all withdrawn.
                is_blameless = (
                    withdrawn and _RESOURCE.search(text) and len(re.findall(r"device\.(?!driver)", text)) == 1
                )
                return withdrawn if is_blameless else [finding("selector", problem, _SEE_SLICES), *withdrawn]
        return await self._explain_shortage(subject, request, count, devices, texts)

    async def _explain_shortage(
        self, subject: str, request: Object, count: int, devices: list[PublishedDevice], texts: list[str]
    ) -> list[Result]:
        claimed = {} if request.get("adminAccess") else await self._cluster.holders_by_device()
        taken = [each for each in devices if each.key in claimed and not each.device.get("allowMultipleAllocations")]
        tainted = [] if request.get("tolerations") else [each for each in devices if each.is_tainted]
        keys, wants_all = {each.key for each in taken}, request.get("allocationMode") == "All"
        unavailable = keys | {each.key for each in tainted}
        # A request for all devices of a node fails there if even one is unavailable.
        ruled_out_nodes = {each.node for each in (*taken, *tainted)} if wants_all else set()
        if (
            _most_on_a_node(
                [each for each in devices if each.key not in unavailable and each.node not in ruled_out_nodes]
            )
            >= count
        ):
            return [ok("claim", f"{subject} matches enough free devices")]
        results = await self._explain_withdrawn({each.driver for each in devices}, texts)
        if tainted and _most_on_a_node(devices) >= count and all(each.check != "fault" for each in results):
            problem = (
                f"{subject} matches devices that have a taint: {short_list(each.device['name'] for each in tainted)}"
            )
            results.append(finding("fault", problem, f"tolerate the taint, or {CHECK_THE_NODE}"))
        if taken and (results or _most_on_a_node(devices) >= count):
            holders, wanted = short_list(claimed[key] for key in keys), "all" if wants_all else count
            problem = f"{subject} needs {wanted} of the matching devices on one node, and they are held by {holders}"
            results.insert(0, finding("held", problem, FREE_A_DEVICE))
        few = f"{subject} needs {count} devices, and no node has more than {_most_on_a_node(devices)} that match"
        return results or [finding("resource", few, "ask for fewer, or widen the selectors")]

    async def _explain_withdrawn(self, drivers: Collection[str], texts: list[str]) -> list[Result]:
        """Findings about wanted devices that are missing from the slices, or tainted there.

        The agent withdraws or taints a device while it is faulty, or held through the Device Plugin API.
        """
        resources = set(_RESOURCE.findall(" ".join(texts)))

        def is_wanted(driver: str, resource: str | None) -> bool:
            return driver in drivers and (not resources or resource is None or resource in resources)

        def wanted_among(names: Collection[str]) -> bool:
            return any(is_wanted(*name.split("/", 1)) for name in names if "/" in name)

        nodes = await self._cluster.candidate_nodes(self._pod)
        names = {node["metadata"]["name"] for node in nodes}
        serving = [node["metadata"]["name"] for node in nodes if wanted_among(node["status"].get("capacity") or ())]
        pods = [pod for pods in await asyncio.gather(*map(self._cluster.pods_on, serving)) for pod in pods]
        results = []
        if holders := [f"pod {namespaced_name(pod)}" for pod in pods if wanted_among(extended_resources(pod))]:
            problem = (
                f"devices of {short_list(drivers)} are held through the Device Plugin API by {short_list(holders)}"
            )
            results.append(finding("held", problem, FREE_A_DEVICE))
        faults = [f for f in await self._faults.find_all() if f.node in names and is_wanted(f.driver, f.resource)]
        return results + fault_findings(faults)
