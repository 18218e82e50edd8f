"""Whether devlet's agents run on a node, and whether their drivers and devices are sound.

An agent on this machine is asked through its control sockets. An agent that dies before it has read its config leaves
no socket, so the doctor also reads the state of the agents' pods, if its credentials allow that.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from devlet.agent.node_status import Status, driver_statuses, failures, is_broken
from devlet.agent.options import Options, driver_dir, holds_dir
from devlet.doctor.cluster import ClusterReader, namespaced_name
from devlet.doctor.containers import STALE_FIX, containers_of
from devlet.doctor.faults import fault_findings, fault_of
from devlet.kube.api import Object
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, ok
from devlet.platform.processes import Process, read_or_empty
from devlet.platform.root import HostRoot
from devlet.platform.tasks import in_thread

_READ_THE_LOG = "read the agent's log, with 'kubectl logs --previous' or 'journalctl -u devlet', and fix what it says"


async def local_agents(root: HostRoot, kubelet_dir: str) -> dict[str, Status] | None:
    """The `devlet status` of each driver on this machine, by its name. None if this user may not ask."""
    try:
        return await in_thread(partial(driver_statuses, root, kubelet_dir))
    except OSError:
        return None


def _host_paths(pod: Object) -> list[str]:
    return [each["hostPath"]["path"] for each in pod["spec"].get("volumes") or () if "hostPath" in each]


async def _agent_pods(cluster: ClusterReader, node: str) -> list[Object]:
    """Anybody can give a pod the label, so a pod counts only if it also mounts folders of the host."""
    with contextlib.suppress(CannotCheck):  # The agent's own account, and most users, may not list these pods.
        return [
            pod
            for pod in await cluster.pods_on(node)
            if (pod["metadata"].get("labels") or {}).get("app.kubernetes.io/name") == "devlet"
            and _host_paths(pod)
            and not pod["metadata"].get("deletionTimestamp")
        ]
    return []


def _pod_findings(pod: Object) -> list[Result]:
    meta = pod["metadata"]
    fix = (
        f"see 'kubectl logs -n {meta['namespace']} {meta['name']}'; correct the config or the image, "
        "or go back with 'kubectl rollout undo' or 'helm rollback'"
    )
    subject = f"the agent's pod {namespaced_name(pod)} on {pod['spec']['nodeName']}"
    return [finding("agent", f"{subject} {each.trouble}", fix) for each in containers_of(pod) if each.trouble]


async def check_agent_pods(cluster: ClusterReader, node: str) -> list[Result]:
    return [result for pod in await _agent_pods(cluster, node) for result in _pod_findings(pod)]


async def explain_outage(cluster: ClusterReader, node: str, driver: str, status: Status | None) -> list[Result]:
    """Findings if the driver is known to be down on the node. `status` is what its agent says, if it can be asked."""
    if status and status["running"] and status.get("serving", True):  # an older agent lacks the second key
        return []
    pods = await _agent_pods(cluster, node)
    pods = [pod for pod in pods if any(path.endswith(f"/plugins/{driver}") for path in _host_paths(pod))]
    # During a rolling update the old pod still serves, whatever happens to the new one.
    is_served = any(all(each.status.get("ready") for each in containers_of(pod)) for pod in pods)
    results = [] if is_served else [result for pod in pods for result in _pod_findings(pod)]
    if status and not results:
        return [finding("agent", f"{driver} on {node}: {'; '.join(failures(status))}", _READ_THE_LOG)]
    if pods and not (is_served or results):
        meta = pods[0]["metadata"]
        fix = f"see 'kubectl exec -n {meta['namespace']} {meta['name']} -- devlet status', and fix what it says"
        return [finding("agent", f"the agent's pod {namespaced_name(pods[0])} on {node} is not ready", fix)]
    return results


def _is_agent(process: Process) -> bool:
    words = read_or_empty(process.folder / "cmdline").split("\0")
    return "run" in words and any(word.endswith("devlet") for word in words[: words.index("run")])


def _check_driver(name: str, status: Status, node: str) -> list[Result]:
    fix = "fix the findings above first; then read the agent's log" if status["running"] else _READ_THE_LOG
    results = [finding("agent", f"{name}: {problem}", fix) for problem in failures(status)]
    results = results or [ok("agent", f"{name} is running; devices: {len(status['devices'])}")]
    broken = list(filter(is_broken, status["devices"]))
    stale = [each for each in broken if each["state"] == "stale"]
    results += [
        finding("device", f"device {each['id']} of {name} is stale: {each['reason']}", STALE_FIX) for each in stale
    ]
    return results + fault_findings(filter(None, (fault_of(node, name, each) for each in broken if each not in stale)))


def check_agents(
    configured: Sequence[str] | None,
    agents: Mapping[str, Status] | None,
    root: HostRoot,
    options: Options,
    processes: Sequence[Process],
) -> Iterator[Result]:
    """`configured` has the drivers that the config gives this node, and is None if there is no config.

    A missing agent is a finding only where devlet has been installed, as the doctor may be run before that.
    """
    if agents is None:
        yield not_checked("agent", "this user may not ask the agents; run as root, or in the agent's pod")
        return
    for name in agents if configured is None else configured:
        folder = driver_dir(options.kubelet_dir, name)
        if name in agents:
            yield from _check_driver(name, agents[name], options.node_name)
        elif root.path(folder).is_dir():
            yield _not_running(name, folder)
        else:
            yield not_checked("agent", f"no agent for {name} answers on this machine")
    if configured or (agents and configured is None):
        return
    # An agent whose config has no driver for this node runs without a socket.
    shared = holds_dir(options.kubelet_dir)
    if configured is None and root.path(shared).is_dir() and not any(map(_is_agent, processes)):
        yield _not_running("devlet", shared)
    else:
        yield not_checked("agent", "no agent answers on this machine")


def _not_running(name: str, folder: str) -> Result:
    problem = f"{name} is installed here, as {folder} shows, but no agent answers: it is stopped or keeps crashing"
    return finding("agent", problem, f"start the agent; if it ends again, {_READ_THE_LOG}")
