"""Each way to install, side by side on one node, and then their removal."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dev import harness

WAYS = ["manifests-config", "manifests-driver", "helm-config", "helm-driver"]
CONFIG = """
drivers:
  - type: mock
    name: {name}.example.com
    resources:
      card: {{count: 2}}
"""
DRIVER = """
import devlet


class Cards(devlet.Driver):
    name = "{name}.example.com"
    fixed_resources = ("card",)

    def discover(self):
        for id in ("card-0", "card-1"):
            node = devlet.DeviceNode("/dev/null", "/dev/mock/" + id)
            yield devlet.Device(id, "card", edits=devlet.Edits(env={{"MOCK_CARD": id}}, device_nodes=[node]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(scope="module")
def installs(cluster, image, folder):
    def set_up(install):
        config, driver = folder / f"{install.name}.yaml", folder / f"{install.name.replace('-', '_')}.py"
        config.write_text(CONFIG.format(name=install.name))
        driver.write_text(DRIVER.format(name=install.name))
        match install.name:
            case "manifests-config":
                install.apply_manifests("--config", config)
            case "manifests-driver":
                install.apply_manifests(f"{driver}:Cards")
            case "helm-config":
                install.install_chart("--config", config)
            case "helm-driver":
                install.install_chart(f"{driver}:Cards")

    installs = {way: harness.Install(cluster, way) for way in WAYS}
    with ThreadPoolExecutor(len(WAYS)) as pool:
        try:
            list(pool.map(set_up, installs.values()))
            yield installs
        finally:
            list(pool.map(harness.Install.remove, installs.values()))


@pytest.mark.parametrize("way", WAYS)
def test_install_leads_to_a_pod_with_its_device_through_each_api(cluster, installs, namespace, way):
    driver = f"{way}.example.com"
    installs[way].wait_ready()
    cluster.wait_allocatable(f"{driver}/card", 2)
    namespace.apply(harness.claim("card", f"card.{driver}"))

    # One after the other, as the scheduler and the kubelet could otherwise pick the same card.
    namespace.run(harness.pod("by-claim", claims=["card"]))
    namespace.run(harness.pod("by-limit", limits={f"{driver}/card": 1}))

    held = {namespace.exec(pod, "test -c /dev/mock/$MOCK_CARD; echo $MOCK_CARD") for pod in namespace.pods()}
    assert held == {"card-0", "card-1"}
    assert "Traceback" not in installs[way].describe()


def test_image_writes_the_same_helm_values_as_an_installed_devlet(installs, folder):
    install = installs["helm-config"]
    command = install.manifests_command("--helm-values", "--config", folder / "helm-config.yaml")
    # In the pod, DEVLET_CONFIG names the config.
    in_the_image = command[command.index("devlet") : -2]

    written = install.kubectl("exec", install.wait_ready()["metadata"]["name"], "--", *in_the_image)

    assert written == subprocess.check_output(command, text=True)


def test_uninstall_leaves_no_slices_sockets_or_cdi_files(cluster, node, installs, namespace, plugin_sockets):
    """The last test here, as it removes what the others share."""
    drivers = [f"{way}.example.com" for way in WAYS]
    for way, install in installs.items():
        install.wait_ready()
        namespace.apply(harness.claim(way, f"card.{way}.example.com"))
    namespace.run(harness.pod("user", claims=WAYS))

    def files():
        return [path for driver in drivers for path in node.path("/var/run/cdi").glob(f"*{driver}*")]

    sockets = plugin_sockets()
    assert len(files()) == len(WAYS)
    assert all(map(cluster.slices, drivers))

    namespace.delete("user")
    with ThreadPoolExecutor(len(WAYS)) as pool:
        list(pool.map(harness.Install.remove, installs.values()))

    assert files() == []
    assert [path for path in plugin_sockets() if any(way in path for way in WAYS)] == []
    # These are named by a hash, and earlier tests' agents may have left others.
    assert sum("/device-plugins/" in path for path in sockets - plugin_sockets()) == len(WAYS)
    harness.wait_for("the kubelet to delete the slices", lambda: not any(map(cluster.slices, drivers)))
    for kind in ("DeviceClass", "ClusterRole", "ClusterRoleBinding", "ValidatingAdmissionPolicy"):
        names = [each["metadata"]["name"] for each in cluster.api.find(kind)]
        assert [name for name in names if any(way in name for way in WAYS)] == []
    for driver in drivers:
        cluster.wait_allocatable(f"{driver}/card", 0)
        kept = {path.name for path in node.path(f"/var/lib/kubelet/plugins/{driver}").iterdir()}
        assert "ledger.db" in kept
