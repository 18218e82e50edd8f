"""The agent's DaemonSet."""

import zlib

from devlet.deploy import disks, mounts, rbac
from devlet.deploy.bundle import CONFIG_KEY
from devlet.deploy.install import Install, Object

_CONFIG_DIR = "/etc/devlet"
_PORT = 8080
# The agent has under 64 MiB resident and is all but idle. There is no limit: a driver's own needs are unknown, and
# an agent that is killed holds up pods.
_REQUESTS = {"cpu": "10m", "memory": "96Mi"}


def config_volume(install: Install) -> Object:
    return {"name": "config", "configMap": {"name": install.name}}


def config_mount() -> Object:
    """Without subPath, so that an edit arrives."""
    return {"name": "config", "mountPath": _CONFIG_DIR, "readOnly": True}


def config_env() -> list[Object]:
    return [
        {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "DEVLET_CONFIG", "value": f"{_CONFIG_DIR}/{CONFIG_KEY}"},
    ]


def _env(install: Install) -> list[Object]:
    """Variables and not flags, so that commands run with `kubectl exec` have them too."""
    values = {
        "DEVLET_HOST_ROOT": mounts.HOST_ROOT,
        "DEVLET_KUBELET_DIR": install.preset.kubelet_dir,
        "DEVLET_DEVICE_PLUGIN_DIR": install.preset.device_plugin_dir,
        "DEVLET_CDI_DIR": mounts.cdi_dir(install),
        "DEVLET_API": install.api,
    }
    return [*config_env(), *({"name": name, "value": value} for name, value in values.items() if value)]


def _security(install: Install) -> Object:
    # The kubelet's folders and sockets are root's own, so root needs no capability for them.
    common = {"runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": True}
    if any(driver.asked.privileged for driver in install.drivers):
        return {**common, "privileged": True}
    added = sorted({name.upper().removeprefix("CAP_") for each in install.drivers for name in each.asked.capabilities})
    return {
        **common,
        # The kernel's rule, which the API server may insist on: this capability implies escalation.
        "allowPrivilegeEscalation": "SYS_ADMIN" in added,
        "capabilities": {"drop": ["ALL"], **({"add": added} if added else {})},
        "seccompProfile": {"type": "RuntimeDefault"},
        # SELinux keeps the usual container type from the kubelet's sockets. Without SELinux this does nothing.
        "seLinuxOptions": {"type": "spc_t"},
    }


def _probe(path: str, period: int, failures: int) -> Object:
    request = {"path": path, "port": "http"}
    return {"httpGet": request, "periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}


def _volume(mount: mounts.HostMount) -> Object:
    if mount.hides:
        return {"name": mount.name, "emptyDir": {}}
    return {"name": mount.name, "hostPath": {"path": mount.host_path, **({"type": mount.type} if mount.type else {})}}


def _volume_mount(mount: mounts.HostMount) -> Object:
    propagation = {"mountPropagation": "HostToContainer"} if mount.follows else {}
    return {"name": mount.name, "mountPath": mount.inside, "readOnly": not mount.writable, **propagation}


def daemon_set(install: Install) -> Object:
    host_mounts = mounts.host_mounts(install)
    host_network = any(driver.asked.host_network for driver in install.drivers)
    # On the host 8080 is often taken. This range is below those of NodePorts and of outgoing connections.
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
        "securityContext": _security(install),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [config_mount(), {"name": "tmp", "mountPath": "/tmp"}, *map(_volume_mount, host_mounts)],
    }
    pod: Object = {
        "serviceAccountName": install.name,
        "automountServiceAccountToken": bool(rbac.rules(install)),
        # A Service's variables could be taken for devlet's own.
        "enableServiceLinks": False,
        "priorityClassName": "system-node-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": [{"operator": "Exists"}],
        **({"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"} if host_network else {}),
        **({"hostPID": True} if any(driver.asked.host_pid for driver in install.drivers) else {}),
        "containers": [container],
        "volumes": [config_volume(install), {"name": "tmp", "emptyDir": {}}, *map(_volume, host_mounts)],
    }
    if disks.offers_disks(install):
        container["volumeMounts"].append(disks.socket_mount(read_only=True))
        pod |= {"initContainers": [disks.container(install)], "volumes": [*pod["volumes"], *disks.volumes()]}
    # On the host's network, a new pod could not bind the port while the old one has it.
    update = {"maxSurge": 0, "maxUnavailable": 1} if host_network else {"maxSurge": 1, "maxUnavailable": 0}
    spec = {
        "selector": {"matchLabels": install.labels},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": update},
        "template": {"metadata": {"labels": install.labels}, "spec": pod},
    }
    return install.namespaced("apps/v1", "DaemonSet", spec=spec)
