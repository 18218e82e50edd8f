"""A pod that is held until a driver's `attach` is done, or that started before it."""

import re

from devlet.doctor.cluster import Cluster, container_states
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding

# As the NRI plugin and the OCI hook word it, inside the runtime's own text.
_HELD = re.compile(r"claim \S+ is not attached (yet|to this pod)\b.*")


def held_containers(pod: Object) -> list[Result]:
    results = []
    for name, kind, state in container_states(pod):
        if held := _HELD.search(state.get("message", "")):
            final = kind == "terminated" and pod["spec"].get("restartPolicy") == "Never"
            then = "then replace the pod" if final else "the kubelet tries again by itself"
            fix = f"fix what 'devlet status' on {pod['spec']['nodeName']} reports, or start its agent; {then}"
            results.append(finding("attach", f"container {name} is held: {held[0]}", fix))
    return results


async def late_attaches(cluster: Cluster, pod: Object) -> list[Result]:
    fix = "restart the container if it reads its interfaces only once; list the claim in each container that needs it"
    late = {event["message"] for event in await cluster.events_of(pod) if event.get("reason") == "AttachedLate"}
    return [finding("attach", message, fix) for message in sorted(late)]


async def waits_in_a_hook(cluster: Cluster, pod: Object) -> bool:
    """While the hook waits, the only sign is a container that has been created and not started."""
    steps = [(e.get("reason"), e["involvedObject"].get("fieldPath")) for e in await cluster.events_of(pod)]
    return any(reason == "Created" and ("Started", container) not in steps for reason, container in steps)
