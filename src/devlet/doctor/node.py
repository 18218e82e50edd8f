"""`devlet doctor` without `--pod`: whether this node is fit to serve devices.

This module works out which drivers and APIs the agent would serve here, and then runs only the checks that apply to
those. A node that serves only the Device Plugin API, for example, needs neither CDI nor the API server. The results
come in the order in which to fix them, since an early problem often causes the later ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from devlet.agent.dryrun import DryHost, dry_run
from devlet.agent.options import Options
from devlet.agent.per_driver.instance import make_driver
from devlet.agent.placement import apis_for, choose, fits_name
from devlet.config.entry import Entry
from devlet.doctor.agents import check_agent_pods, check_agents, local_agents
from devlet.doctor.cluster import ClusterReader
from devlet.doctor.inotify import check_inotify
from devlet.doctor.installation import agent_permissions, check_objects, check_permissions, server_release
from devlet.doctor.kubelet import check_dra, check_folders, check_version, runtime_endpoint
from devlet.doctor.plugins import check_rivals
from devlet.doctor.runtime import check_cdi, check_cdi_dir, check_nri, check_shell
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kube.api import ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.doctor import CannotCheck, Result, finding, not_checked
from devlet.model.extensions import ChecksNode
from devlet.model.names import short_list
from devlet.platform.processes import all_processes, host_processes
from devlet.platform.root import HostRoot
from devlet.platform.runtime_config import RuntimeConfig, find_runtime
from devlet.platform.tasks import in_thread

_UNREACHABLE = "this check needs the API server"


@dataclass
class _ClusterFacts:
    """What the API server says about the cluster and this node. A fact that could not be read keeps its default."""

    reached: bool = False
    dra_version: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    kubelet_version: str = ""
    runtime_version: str = ""
    results: list[Result] = field(default_factory=list)


async def _read_cluster(access: Access) -> _ClusterFacts:
    if not access.has_credentials:
        return _ClusterFacts(results=[not_checked("kubelet-version", NO_CREDENTIALS)])
    try:
        api = await ResourceApi.discover(await access.client())
    except ApiError as error:
        fix = "check --kubeconfig, and the node's route to the API server"
        return _ClusterFacts(results=[finding("api", str(error), fix), not_checked("kubelet-version", _UNREACHABLE)])
    cluster = _ClusterFacts(reached=True, dra_version=api.version if api else None)
    try:
        node = await access.node()
    except ApiError as error:
        if error.status == 404:
            fix = "pass --node-name as 'kubectl get nodes' shows it"
            cluster.results.append(finding("api", f"the cluster has no node {access.node_name}", fix))
        cluster.results.append(not_checked("kubelet-version", error))
        return cluster
    info = node["status"]["nodeInfo"]
    cluster.labels = node["metadata"].get("labels") or {}
    cluster.kubelet_version, cluster.runtime_version = info["kubeletVersion"], info.get("containerRuntimeVersion", "")
    cluster.results.append(check_version(cluster.kubelet_version))
    return cluster


async def _has_resource(
    options: Options, entries: Mapping[str, Entry], agents: Mapping[str, Object], driver: str, resource: str
) -> bool:
    """Ask the driver's running agent, or else run the driver's discovery."""
    if driver in agents:
        return any(device["resource"] == resource for device in agents[driver]["devices"])
    return resource in (await dry_run(entries[driver], _dry_host(options, driver)))["resources"]


def _dry_host(options: Options, driver: str) -> DryHost:
    root = HostRoot(options.host_root.resolve())
    return DryHost(options.node_name, root, f"{options.kubelet_dir}/plugins/{driver}/data")


async def _check_hardware(options: Options, entry: Entry) -> list[Result]:
    if not issubclass(entry.driver, ChecksNode):
        return []
    return await in_thread(cast(ChecksNode, make_driver(entry, _dry_host(options, entry.name))).check_node)


async def examine_node(options: Options, configured: Sequence[Entry] | None, access: Access) -> list[Result]:
    """`configured` is the config's list of drivers. With None, the drivers of the running agents are checked."""
    root = HostRoot(options.host_root.resolve())
    processes = all_processes(root)
    kubelet = next(iter(host_processes(processes, "kubelet")), None)
    cluster, statuses = await _read_cluster(access), await local_agents(root, options.kubelet_dir)
    agents = {name: status for name, status in (statuses or {}).items() if status["running"]}
    entries = {entry.name: entry for entry in choose(configured or (), options.node_name, cluster.labels)}
    chosen_by_labels = [e.name for e in configured or () if e.when.labels and fits_name(e, options.node_name)]

    # Which APIs would each driver serve?
    allowed: list[Api] = [api for api in (DEVICE_PLUGIN, DRA) if options.api in (api, "both", None)]
    apis: dict[str, Sequence[Api]] = {name: apis_for(entry, options.api) for name, entry in entries.items()}
    if configured is None:
        apis = dict.fromkeys(agents, allowed)
    wanted = {api for own in apis.values() for api in own} if entries else set(allowed)
    dra_only = [name for name, own in apis.items() if DEVICE_PLUGIN not in own]
    if not apis and DEVICE_PLUGIN not in wanted:
        dra_only = ["--api dra"]
    attaching = [name for name, entry in entries.items() if entry.traits.needs_nri(apis[name])]
    dra_absent = cluster.reached and cluster.dra_version is None
    served = wanted - {DRA} if dra_absent else wanted

    results = [*check_folders(options, root, kubelet, dra=DRA in served, device_plugin=DEVICE_PLUGIN in served)]
    results += cluster.results
    if (need_api := dra_only + chosen_by_labels) and not access.has_credentials:
        results.append(not_checked("api", f"{short_list(need_api)} needs the API server, and {NO_CREDENTIALS}"))
    why_unreached = _UNREACHABLE if access.has_credentials else NO_CREDENTIALS
    if DRA in wanted and cluster.reached:
        results.append(check_dra(cluster.dra_version, dra_only, cluster.kubelet_version, kubelet))
    elif DRA in wanted:
        results.append(not_checked("dra", why_unreached))
    if DRA in served:
        runtime: RuntimeConfig | CannotCheck
        try:
            runtime = find_runtime(processes, cluster.runtime_version, runtime_endpoint(kubelet))
        except CannotCheck as reason:
            runtime = reason
        results += [
            check_cdi(runtime, cluster.runtime_version),
            check_cdi_dir(runtime, root, options.cdi_dir),
            check_nri(runtime, root, options.nri_socket, attaching),
            *([check_shell(runtime, root, attaching)] if attaching and not options.no_host_shell else []),
        ]

    release = await server_release(access) if cluster.reached else ()
    permissions = [
        permission
        for name, own in (apis or {"": allowed}).items()
        for permission in agent_permissions(
            served.intersection(own),
            name,
            release,
            node_labels=bool(chosen_by_labels),
            attaches=name in attaching,
            evicts=name in entries and entries[name].evicts,
            restarts=name in entries and entries[name].restarts,
            deletes_rejected=name in entries and entries[name].delete_rejected_pods,
            binds=name in entries and entries[name].prepares_before_binding,
        )
    ]
    if cluster.reached:
        results += await check_permissions(access, permissions, list(entries.values()))
        results += await check_objects(access, list(entries.values()))
    elif permissions:
        results.append(not_checked("permissions", why_unreached))

    # Without a config, a driver's resources are assumed to be under its own name, which is the default.
    domains = {n: entries[n].domain if n in entries else n for n in apis if DEVICE_PLUGIN in apis[n]}
    has_resource = partial(_has_resource, options, entries, agents)
    results += await check_rivals(options, root, [name for name in apis if DRA in apis[name]], domains, has_resource)
    results += check_inotify(root, processes)
    for entry in entries.values():
        results += await _check_hardware(options, entry)
    if cluster.reached:
        results += await check_agent_pods(ClusterReader(await access.client(), dra=None), options.node_name)
    return [*results, *check_agents(None if configured is None else list(entries), statuses, root, options, processes)]
