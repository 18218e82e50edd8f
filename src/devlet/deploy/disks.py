"""What an installation that can offer a disk needs beyond any other: a second container that reads the host's /proc."""

from devlet.deploy.install import Install, Object
from devlet.hardware.processes import COMMAND, HOST_PROC, SOCKET
from devlet.kube.api import POD_ACCOUNT

_REQUESTS = {"cpu": "1m", "memory": "24Mi"}


def offers_disks(install: Install) -> bool:
    return any(driver.asked.disks for driver in install.drivers)


def socket_mount(*, read_only: bool) -> Object:
    return {"name": COMMAND, "mountPath": str(SOCKET.parent), "readOnly": read_only}


def volumes() -> list[Object]:
    return [
        {"name": COMMAND, "emptyDir": {}},
        {"name": f"{COMMAND}-no-token", "emptyDir": {}},
        {"name": f"{COMMAND}-proc", "hostPath": {"path": "/proc"}},
    ]


def container(install: Install) -> Object:
    """A sidecar: it starts before the agent, and `kubectl logs` and `exec` still mean the agent."""
    return {
        "name": COMMAND,
        "image": install.image,
        "args": [COMMAND],
        "restartPolicy": "Always",
        "resources": {"requests": _REQUESTS},
        "securityContext": {
            "runAsUser": 0,
            "runAsGroup": 0,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            # The first lists another user's /proc/PID/fd, and the second follows the links in it (proc(5)).
            "capabilities": {"drop": ["ALL"], "add": ["DAC_READ_SEARCH", "SYS_PTRACE"]},
            "seccompProfile": {"type": "RuntimeDefault"},
            "seLinuxOptions": {"type": "spc_t"},
            # The runtimes' default profile lets a container inspect only processes that have the same profile.
            "appArmorProfile": {"type": "Unconfined"},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            socket_mount(read_only=False),
            # Kubernetes gives the pod's token to each container that has nothing else mounted at this path.
            {"name": f"{COMMAND}-no-token", "mountPath": str(POD_ACCOUNT), "readOnly": True},
            {"name": f"{COMMAND}-proc", "mountPath": str(HOST_PROC), "readOnly": True},
        ],
    }
