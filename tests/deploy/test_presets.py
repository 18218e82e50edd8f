import pytest

from devlet.deploy.presets import PRESETS
from devlet.sim import Request

LAYOUTS = {
    "k3s": {},
    "k0s": {"kubelet_dir": "/var/lib/k0s/kubelet"},
    "microk8s": {"kubelet_dir": "/var/snap/microk8s/common/var/lib/kubelet", "kubelet_link": True},
    "talos": {"cdi_dir": "/run/cdi"},
    "cri-o": {},
    "openshift": {},
}


@pytest.mark.parametrize("preset", PRESETS)
async def test_presets_folders_serve_both_apis_on_a_node_of_that_layout(manifests, mock, make_node, tmp_path, preset):
    printed = manifests(f"--preset={preset}", config=mock)
    folders = {key: printed.env[f"DEVLET_{key.upper()}"] for key in ("kubelet_dir", "device_plugin_dir", "cdi_dir")}
    writable = [path for path, mount in printed.mounts.items() if not mount["readOnly"]]
    kubelet = folders["kubelet_dir"]
    served_in = [f"{kubelet}/plugins/gpu.example.com", f"{kubelet}/plugins_registry"]
    assert {*served_in, folders["device_plugin_dir"], folders["cdi_dir"]} <= set(writable)
    node = await make_node(**LAYOUTS[preset])
    await node.start_agent_from(tmp_path / "config.yaml", **folders)

    by_limit = await node.run_pod(limits={"gpu.example.com/gpu": 1})
    await node.delete_pod(by_limit)
    by_claim = await node.run_pod(claims=[node.claim(Request("gpu.example.com"))])

    assert all(pod.main.env["MOCK_GPU"].startswith("gpu-") for pod in (by_limit, by_claim))


def test_k0s_keeps_the_device_plugin_folder_outside_the_kubelets(manifests, mock):
    volumes = [each["hostPath"] for each in manifests("--preset=k0s", config=mock).pod["volumes"] if "hostPath" in each]
    assert [each for each in volumes if each.get("type") == "Directory"] == [
        {"path": "/var/lib/k0s/kubelet/plugins_registry", "type": "Directory"},
        {"path": "/var/lib/k0s/kubelet/pod-resources", "type": "Directory"},
        {"path": "/var/lib/kubelet/device-plugins", "type": "Directory"},
    ]


def test_folder_option_wins_over_the_preset(manifests, mock):
    printed = manifests("--preset=talos", "--cdi-dir=/var/cdi/dynamic/", config=mock)
    assert printed.env["DEVLET_CDI_DIR"] == "/var/cdi/dynamic"
    assert {path for path in printed.mounts if "cdi" in path} == {"/var/cdi/dynamic"}


def test_openshift_may_use_the_privileged_constraints_in_its_own_namespace(manifests, mock):
    binding = manifests("--preset=openshift", "--api=device-plugin", config=mock).one("RoleBinding")
    assert binding["roleRef"]["name"] == "system:openshift:scc:privileged"
    assert binding["subjects"] == [{"kind": "ServiceAccount", "name": "devlet", "namespace": "devlet-system"}]


@pytest.mark.parametrize("name", PRESETS)
def test_command_warns_that_a_preset_is_untried(manifests, mock, name):
    notes = manifests(f"--preset={name}", config=mock).notes
    assert f"preset {name} " in notes
    assert PRESETS[name].note in notes


@pytest.mark.parametrize("preset", ["cri-o", "openshift"])
def test_agent_on_crio_can_write_cdi_files_without_dra(manifests, mock, preset):
    printed = manifests(f"--preset={preset}", "--api=device-plugin", config=mock)
    assert printed.env["DEVLET_DEVICE_PLUGIN_CDI"] == "true"
    assert not printed.mounts[printed.env["DEVLET_CDI_DIR"]]["readOnly"]


def test_preset_sets_only_its_own_variables(manifests, mock):
    standard = manifests(config=mock).env
    added = {
        preset: {
            key: value for key, value in manifests(f"--preset={preset}", config=mock).env.items() if key not in standard
        }
        for preset in ("talos", "microk8s")
    }
    assert added == {
        "talos": {"DEVLET_NO_HOST_SHELL": "true"},
        "microk8s": {"CNI_PATH": "/var/snap/microk8s/current/opt/cni/bin"},
    }
