"""The values of `devlet manifests --preset`: how Kubernetes distributions differ from a standard node.

Most of them move a folder that the agent must mount. The presets follow public bug reports and other drivers' install
notes, and have been tested only on a simulated node.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR


@dataclass(frozen=True, kw_only=True)
class Preset:
    kubelet_dir: str = KUBELET_DIR
    device_plugin_dir: str = DEVICE_PLUGIN_DIR
    """Separate from `kubelet_dir`, because the kubelet's --root-dir does not move it (kubernetes/kubernetes#120626)."""
    cdi_dir: str = CDI_DIR
    """Where the container runtime reads Container Device Interface (CDI) files."""
    device_plugin_cdi: bool = False
    """Whether the Device Plugin API gives device nodes through CDI files, which the agent then needs `cdi_dir` for."""
    no_host_shell: bool = False
    """Whether the host lacks the shell that devlet's OCI hooks run in."""
    cni_path: str | None = None
    """Where the host keeps its CNI plugins, if not in the standard folder."""
    scc: str | None = None
    """The OpenShift SecurityContextConstraints that the agent must be allowed to use."""
    note: str = ""
    """Advice that `devlet manifests` prints when the preset is chosen."""

    @property
    def env(self) -> dict[str, str]:
        """The agent's variables for the differences that need no folder mounted."""
        values = {
            "DEVLET_DEVICE_PLUGIN_CDI": self.device_plugin_cdi and "true",
            "DEVLET_NO_HOST_SHELL": self.no_host_shell and "true",
            "CNI_PATH": self.cni_path,
        }
        return {name: value for name, value in values.items() if value}


PRESETS: Mapping[str, Preset] = {
    "k3s": Preset(note="k3s has the standard folders, unless it is very old or its kubelet has a root-dir argument"),
    "k0s": Preset(kubelet_dir="/var/lib/k0s/kubelet"),
    # /var/lib/kubelet is a link to this folder, so the standard device-plugin folder is still right.
    "microk8s": Preset(
        kubelet_dir="/var/snap/microk8s/common/var/lib/kubelet", cni_path="/var/snap/microk8s/current/opt/cni/bin"
    ),
    "talos": Preset(
        cdi_dir="/run/cdi",
        no_host_shell=True,
        note="for DRA, containerd's cdi_spec_dirs must list the CDI folder; older Talos needs a patch",
    ),
    "cri-o": Preset(device_plugin_cdi=True),
    "openshift": Preset(device_plugin_cdi=True, scc="privileged"),
}
