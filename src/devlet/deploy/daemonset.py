"""The DaemonSet that runs the agent on every node.

The pod has no privilege, capability or host namespace unless a driver's `manifests()` asks for it. By default it holds
no part of the config, because the agent reloads an edited ConfigMap without a restart. If a driver can offer a disk,
the pod has a second container that finds out which disks the host's processes have open.
"""

import zlib

from devlet.deploy import mounts, revision
from devlet.deploy.agent_access import rbac_rules
from devlet.deploy.config_map import CONFIG_KEY
from devlet.deploy.install import Install, Object
from devlet.hardware.processes import COMMAND, HOST_PROC, SOCKET
from devlet.kube.api import POD_ACCOUNT

_CONFIG_DIR = "/etc/devlet"
_PORT = 8080
# The old agent stays for this long after the new one is ready, and takes the drivers back if that one crashes.
MIN_READY_SECONDS = 5
# The agent uses under 64 MiB and is almost idle. It has no limits, because a driver's own needs are unknown, and pods
# cannot start while a killed agent restarts.
_REQUESTS = {"cpu": "10m", "memory": "96Mi"}

# The kubelet's folders and sockets belong to root, so root needs no capability to use them.
_AS_ROOT = {"runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": True}
# SELinux denies the usual container type access to the kubelet's sockets. Without SELinux, "spc_t" has no effect.
_PROFILES = {"seccompProfile": {"type": "RuntimeDefault"}, "seLinuxOptions": {"type": "spc_t"}}

# This has no subPath, because the kubelet does not update a subPath mount when the ConfigMap is edited.
CONFIG_MOUNT = {"name": "config", "mountPath": _CONFIG_DIR, "readOnly": True}
CONFIG_ENV: list[Object] = [
    {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
    {"name": "DEVLET_CONFIG", "value": f"{_CONFIG_DIR}/{CONFIG_KEY}"},
]


def _env(install: Install) -> list[Object]:
    """The options are passed as variables, so that a command that is run with `kubectl exec` has them too."""
    values = {
        "DEVLET_HOST_ROOT": mounts.HOST_ROOT,
        "DEVLET_KUBELET_DIR": install.preset.kubelet_dir,
        "DEVLET_DEVICE_PLUGIN_DIR": install.preset.device_plugin_dir,
        "DEVLET_CDI_DIR": mounts.cdi_dir(install),
        "DEVLET_API": install.api,
        "DEVLET_INSTALLATION": install.cluster_name,
        "DEVLET_REVISION": revision.name(install),
        **install.preset.env,
    }
    env = [*CONFIG_ENV, *({"name": name, "value": value} for name, value in values.items() if value)]
    if install.cluster_view:
        env += [
            {"name": "DEVLET_REPORT_TO", "value": f"{install.namespace}/{install.name}"},
            {"name": "DEVLET_POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ]
    return env


def _security_context(install: Install) -> Object:
    if any(driver.manifests.privileged for driver in install.drivers):
        return {**_AS_ROOT, "privileged": True}
    asked = [name for driver in install.drivers for name in driver.manifests.capabilities]
    added = sorted({name.upper().removeprefix("CAP_") for name in asked})
    return {
        **_AS_ROOT,
        # SYS_ADMIN always allows escalation, and the API server may refuse a pod that claims otherwise.
        "allowPrivilegeEscalation": "SYS_ADMIN" in added,
        "capabilities": {"drop": ["ALL"], **({"add": added} if added else {})},
        **_PROFILES,
        # The runtimes' default profile lets a container signal only processes that have the same profile.
        **({"appArmorProfile": {"type": "Unconfined"}} if any(d.entry.restarts for d in install.drivers) else {}),
    }


def _probe(path: str, period: int, failures: int) -> Object:
    request = {"path": path, "port": "http"}
    return {"httpGet": request, "periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}


def _volume(mount: mounts.HostMount) -> Object:
    if mount.is_mask:
        return {"name": mount.name, "emptyDir": {}}
    return {"name": mount.name, "hostPath": {"path": mount.host_path, **({"type": mount.type} if mount.type else {})}}


def _volume_mount(mount: mounts.HostMount) -> Object:
    propagation = {"mountPropagation": "HostToContainer"} if mount.propagates else {}
    return {"name": mount.name, "mountPath": mount.container_path, "readOnly": not mount.writable, **propagation}


def _add_disk_sidecar(pod: Object, image: str) -> None:
    """Adds the container that reads the host's /proc, and tells the agent over a socket which disks are open.

    It is a separate container so that the agent, which has a token and runs drivers, cannot inspect other processes.
    As a sidecar it starts before the agent, and `kubectl logs` and `kubectl exec` still default to the agent.
    """
    socket_mount = {"name": COMMAND, "mountPath": str(SOCKET.parent)}
    sidecar = {
        "name": COMMAND,
        "image": image,
        "args": [COMMAND],
        "restartPolicy": "Always",
        "resources": {"requests": {"cpu": "1m", "memory": "24Mi"}},
        "securityContext": {
            **_AS_ROOT,
            "allowPrivilegeEscalation": False,
            # DAC_READ_SEARCH lists another user's /proc/PID/fd, and SYS_PTRACE follows the links in it (proc(5)).
            "capabilities": {"drop": ["ALL"], "add": ["DAC_READ_SEARCH", "SYS_PTRACE"]},
            **_PROFILES,
            # The runtimes' default profile lets a container inspect only processes that have the same profile.
            "appArmorProfile": {"type": "Unconfined"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {**socket_mount, "readOnly": False},
            # Kubernetes gives the pod's token to each container that has nothing else mounted at this path
            # (plugin/pkg/admission/serviceaccount/admission.go).
            {"name": f"{COMMAND}-no-token", "mountPath": str(POD_ACCOUNT), "readOnly": True},
            {"name": f"{COMMAND}-proc", "mountPath": str(HOST_PROC), "readOnly": True},
        ],
    }
    pod["initContainers"] = [sidecar]
    pod["containers"][0]["volumeMounts"].append({**socket_mount, "readOnly": True})
    pod["volumes"] += [
        {"name": COMMAND, "emptyDir": {}},
        {"name": f"{COMMAND}-no-token", "emptyDir": {}},
        {"name": f"{COMMAND}-proc", "hostPath": {"path": "/proc"}},
    ]


def daemon_set(install: Install) -> Object:
    host_mounts = mounts.host_mounts(install)
    host_network = any(driver.manifests.host_network for driver in install.drivers)
    # Port 8080 is often taken on the host. 20000-29999 is below the ranges of NodePorts and of outgoing connections.
    port = 20000 + zlib.adler32(install.cluster_name.encode()) % 10000 if host_network else _PORT
    container: Object = {
        "name": "devlet",
        "image": install.image,
        "args": ["run", f"--listen=:{port}"],
        "env": _env(install),
        "ports": [{"name": "http", "containerPort": port}],
        "startupProbe": _probe("/healthz", 2, 150),
        "livenessProbe": _probe("/healthz", 20, 3),
        "readinessProbe": _probe("/readyz", 5, 3),
        "resources": {"requests": _REQUESTS},
        "securityContext": _security_context(install),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [CONFIG_MOUNT, {"name": "tmp", "mountPath": "/tmp"}, *map(_volume_mount, host_mounts)],
    }
    pod: Object = {
        "serviceAccountName": install.name,
        "automountServiceAccountToken": bool(rbac_rules(install)),
        # A Service named devlet would add DEVLET_* variables, which could be mistaken for options.
        "enableServiceLinks": False,
        "priorityClassName": "system-node-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"operator": "Exists"}],
        **({"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"} if host_network else {}),
        **({"hostPID": True} if any(driver.manifests.host_pid for driver in install.drivers) else {}),
        "containers": [container],
        "volumes": [
            {"name": CONFIG_MOUNT["name"], **revision.volume_source(install)},
            {"name": "tmp", "emptyDir": {}},
            *map(_volume, host_mounts),
        ],
    }
    if any(driver.manifests.disks for driver in install.drivers):
        _add_disk_sidecar(pod, install.image)
    # The new pod normally starts before the old one stops, so the node is never without an agent for long. On the
    # host's network it cannot, because the old pod has the port.
    update = {"maxSurge": 0, "maxUnavailable": 1} if host_network else {"maxSurge": 1, "maxUnavailable": 0}
    files = revision.annotations(install)
    spec = {
        "minReadySeconds": MIN_READY_SECONDS,
        "selector": {"matchLabels": install.labels},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": update},
        "template": {"metadata": {"labels": install.labels, **({"annotations": files} if files else {})}, "spec": pod},
    }
    return install.namespaced("apps/v1", "DaemonSet", spec=spec)
