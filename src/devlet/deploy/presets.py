"""How Kubernetes distributions differ from a plain node. chart/devlet/presets.yaml says the same."""

from collections.abc import Mapping
from dataclasses import dataclass

from devlet.agent.options import CDI_DIR, DEVICE_PLUGIN_DIR, KUBELET_DIR


@dataclass(frozen=True, kw_only=True)
class Preset:
    kubelet_dir: str = KUBELET_DIR
    device_plugin_dir: str = DEVICE_PLUGIN_DIR
    """The kubelet's --root-dir does not move this."""
    cdi_dir: str = CDI_DIR
    scc: str | None = None
    """The OpenShift SecurityContextConstraints that the agent must be allowed to use."""
    tried: bool = False
    """Whether devlet has been run on it."""
    note: str = ""


PRESETS: Mapping[str, Preset] = {
    "k3s": Preset(note="k3s has the standard folders, unless it is very old or its kubelet has a root-dir argument"),
    "k0s": Preset(kubelet_dir="/var/lib/k0s/kubelet"),
    # /var/lib/kubelet is a link to this, which is how the kubelet reaches its device-plugin folder.
    "microk8s": Preset(kubelet_dir="/var/snap/microk8s/common/var/lib/kubelet"),
    "talos": Preset(
        cdi_dir="/run/cdi",
        note="for DRA, containerd's cdi_spec_dirs must list the CDI folder; older Talos needs a patch",
    ),
    "openshift": Preset(scc="privileged"),
}
