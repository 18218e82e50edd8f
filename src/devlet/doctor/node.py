"""The checks of a node, in the order in which to fix what they find."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from devlet.agent.dryrun import DryHost, dry_run
from devlet.agent.options import Options
from devlet.agent.placement import apis_for, choose, fits_name
from devlet.config.entry import Entry
from devlet.doctor import gates, injection, sandboxes
from devlet.doctor.agents import check_agents, local_agents
from devlet.doctor.folders import check_folders
from devlet.doctor.inotify import check_inotify
from devlet.doctor.objects import check_objects
from devlet.doctor.permissions import check_permissions, own_needs, server_release
from devlet.doctor.processes import Process, all_processes, named
from devlet.doctor.rivals import check_rivals
from devlet.doctor.runtimes import Runtime, find_runtime
from devlet.kube.access import NO_CREDENTIALS, Access
from devlet.kube.api import ApiError, Object
from devlet.kube.resource import ResourceApi
from devlet.model.allocation import DEVICE_PLUGIN, DRA, Api
from devlet.model.doctor import CannotCheck, Result, finding, not_checked, some
from devlet.model.driver import attaches
from devlet.platform.root import HostRoot


@dataclass
class _Cluster:
    """What the API server says, as far as it will."""

    reached: bool = False
    dra_version: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    kubelet: str = ""
    runtime: str = ""
    results: list[Result] = field(default_factory=list)


async def _ask_cluster(access: Access) -> _Cluster:
    if not access.has_credentials:
        return _Cluster(results=[not_checked("kubelet-version", NO_CREDENTIALS)])
    try:
        api = await ResourceApi.discover(await access.client())
    except ApiError as error:
        fix = "check --kubeconfig, and the node's route to the API server"
        return _Cluster(results=[finding("api", str(error), fix), not_checked("kubelet-version", "it needs the API")])
    cluster = _Cluster(True, api.version if api else None)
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
    cluster.kubelet, cluster.runtime = info["kubeletVersion"], info.get("containerRuntimeVersion", "")
    cluster.results.append(gates.check_version(cluster.kubelet))
    return cluster


def _runtime(processes: list[Process], kubelet: Process | None, reported: str) -> Runtime | CannotCheck:
    endpoint = kubelet.flag("--container-runtime-endpoint") if kubelet else None
    with contextlib.suppress(CannotCheck):
        endpoint = gates.kubelet_config(kubelet)["endpoint"]
    try:
        return find_runtime(processes, reported, endpoint)
    except CannotCheck as unseen:
        return unseen


async def _serves(
    options: Options, entries: Mapping[str, Entry], agents: Mapping[str, Object], driver: str, resource: str
) -> bool:
    """Plugins may share a domain, so a rival is one for a resource that this driver has."""
    if driver in agents:
        return any(device["resource"] == resource for device in agents[driver]["devices"])
    root = HostRoot(options.host_root.resolve())
    host = DryHost(options.node_name, root, f"{options.kubelet_dir}/plugins/{driver}/data")
    return resource in (await dry_run(entries[driver], host))["resources"]


async def examine_node(options: Options, configured: Sequence[Entry] | None, access: Access) -> list[Result]:
    """With no config, the drivers are those of the running agents, each with its name as its domain."""
    root = HostRoot(options.host_root.resolve())
    processes = all_processes(root)
    kubelet = next(iter(named(processes, "kubelet")), None)
    cluster, agents = await _ask_cluster(access), await local_agents(root, options.kubelet_dir)
    entries = {entry.name: entry for entry in choose(configured or (), options.node_name, cluster.labels)}
    by_labels = [e.name for e in configured or () if e.when.labels and fits_name(e, options.node_name)]

    asked: list[Api] = [api for api in (DEVICE_PLUGIN, DRA) if options.api in (api, "both", None)]
    apis: dict[str, Sequence[Api]] = {name: apis_for(entry, options.api) for name, entry in entries.items()}
    if configured is None:
        apis = dict.fromkeys(agents, asked)
    wanted = {api for served in apis.values() for api in served} if entries else set(asked)
    dra_only = [name for name, served in apis.items() if DEVICE_PLUGIN not in served]
    if not apis and DEVICE_PLUGIN not in wanted:
        dra_only = ["--api dra"]
    attaching = [name for name, entry in entries.items() if DRA in apis[name] and attaches(entry.driver)]
    dra_absent = cluster.reached and cluster.dra_version is None
    served = wanted - {DRA} if dra_absent else wanted

    results = [*check_folders(options, root, kubelet, dra=DRA in served, device_plugin=DEVICE_PLUGIN in served)]
    results += cluster.results
    if (needy := dra_only + by_labels) and not access.has_credentials:
        results.append(not_checked("api", f"{some(needy)} cannot be served without it, and {NO_CREDENTIALS}"))
    unreached = "it needs the API" if access.has_credentials else NO_CREDENTIALS
    if DRA in wanted and cluster.reached:
        results += gates.check_dra(cluster.dra_version, dra_only, cluster.kubelet, kubelet)
    elif DRA in wanted:
        results.append(not_checked("dra", unreached))
    if DRA in served:
        runtime = _runtime(processes, kubelet, cluster.runtime)
        results += injection.check_cdi(runtime, cluster.runtime)
        results += injection.check_cdi_dir(runtime, root, options.cdi_dir)
        results += sandboxes.check_nri(runtime, root, options.nri_socket, attaching)
        results += sandboxes.check_shell(runtime, root, attaching)

    release = await server_release(access) if cluster.reached else ()
    own = [
        need
        for name, choice in (apis or {"": asked}).items()
        for need in own_needs(
            served.intersection(choice), name, release, labels=bool(by_labels), hooks=name in attaching
        )
    ]
    if cluster.reached:
        results += await check_permissions(access, own, list(entries.values()))
        results += await check_objects(access, list(entries.values()))
    elif own:
        results.append(not_checked("permissions", unreached))

    domains = {n: entries[n].domain if n in entries else n for n in apis if DEVICE_PLUGIN in apis[n]}
    serves = partial(_serves, options, entries, agents)
    results += await check_rivals(options, root, [name for name in apis if DRA in apis[name]], domains, serves)
    results += check_inotify(root, processes)
    results += check_agents(list(apis), agents, dra_absent=dra_absent)
    return results
