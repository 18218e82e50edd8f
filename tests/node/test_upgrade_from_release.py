"""An installation of the last release is upgraded to this checkout, as docs/install.md says, while its pods run."""

import json
import os
import subprocess

import pytest

from dev import harness
from dev.harness.image import CHECKOUT, build_driver_image, import_archive
from dev.harness.install import CHART

RELEASE = "19d3dd8"
RELEASE_IMAGE = f"localhost/devlet:{RELEASE}"
# Only what the release's manual shows, since both releases run it.
DRIVER = """
import devlet


class Boards(devlet.Driver):
    fixed_resources = ("limit", "claim")

    def discover(self):
        return [devlet.Device(resource, resource) for resource in self.fixed_resources]

    def prepare(self, allocation):
        allocation.state["prepares"] = allocation.state.get("prepares", 0) + 1

    def release(self, allocation):
        note = self.host.path(f"{self.host.directory}/released-{allocation.devices[0].id}")
        note.write_text(str(allocation.state["prepares"]))
"""


@pytest.fixture(scope="module")
def release(cluster, image, tmp_path_factory):
    """The release's source and chart. Its image is today's, with that source first on the path."""
    tmp_path = tmp_path_factory.mktemp("upgrade")
    source = tmp_path / "release"
    source.mkdir()
    archive = subprocess.run(
        ["git", "-C", CHECKOUT, "archive", RELEASE, "src", "chart"], capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    # The release's command line needs Typer, which today's image lacks.
    steps = "ARG BASE\nFROM ${BASE}\nRUN pip install typer\nCOPY src /release\nENV PYTHONPATH=/release\n"
    (source / "Containerfile").write_text(steps)
    build_driver_image(source, RELEASE_IMAGE, tmp_path / "release.tar", agent_archive=image)
    import_archive(cluster.node, tmp_path / "release.tar")
    (tmp_path / "release.tar").unlink()
    return source


@pytest.mark.parametrize("tool", ["kubectl", "helm"])
def test_upgrade_loses_no_holder(cluster, node, namespace, driver, config, release, tmp_path, tool):
    node.run("rm", "-rf", "/dev/upgrade")
    node.run("sh", "-ec", "mkdir /dev/upgrade; cd /dev/upgrade; mknod limit c 60 11; mknod claim c 60 12")
    (tmp_path / "boards.py").write_text(DRIVER)
    sticks, twins = f"sticks.{driver}", f"twins.{driver}"
    resources = {api: {"path": f"/dev/upgrade/{api}"} for api in ("limit", "claim")}
    entries = [{"type": "host", "name": name, "resources": resources} for name in (sticks, twins)]
    file = config({"type": "boards.py:Boards", "name": driver}, *entries)
    install = harness.Install(cluster, f"{namespace.name}-agent")

    def holders():
        status = install.kubectl(
            "exec", install.wait_ready()["metadata"]["name"], "--", "sh", "-c", "devlet status -ojson || true"
        )
        return {
            (each["name"], device["id"]): [(holder["allocation"], holder["pod"]) for holder in device["holders"]]
            for each in json.loads(status)["drivers"]
            for device in each["devices"]
            if device["holders"] and each["name"].endswith(driver)
        }

    # Each of these installs the release, pauses, and then upgrades it.
    def with_kubectl():
        old = install.manifests_command("--config", file, "--image", RELEASE_IMAGE)
        env = os.environ | {"PYTHONPATH": str(release / "src")}
        (tmp_path / "old.yaml").write_bytes(subprocess.check_output(old, env=env))
        node.run("kubectl", "apply", "-f", tmp_path / "old.yaml")
        yield
        install.apply_manifests("--config", file)

    def with_helm():
        needs = [{"type": "boards.py:Boards", "resources": ["limit", "claim"]}]
        values = {"image": RELEASE_IMAGE, "config": file.read_text(), "files": {"boards.py": DRIVER}}
        (tmp_path / "old.json").write_text(json.dumps({**values, "driverNeeds": needs}))
        install.helm_upgrade(release / "chart/devlet", "--values", tmp_path / "old.json")
        yield
        with pytest.raises(RuntimeError, match=f"devlet manifests --helm-values .*--name {install.name} "):
            install.helm_upgrade(CHART)
        install.install_chart("--config", file, helm_arguments=["--reuse-values", "--set", "driverNeeds="])

    steps = with_helm() if tool == "helm" else with_kubectl()
    try:
        next(steps)
        install.wait_ready()
        for name in (driver, sticks, twins):
            cluster.wait_allocatable(f"{name}/limit", 1)
        namespace.apply(harness.claim("board", f"claim.{driver}"), harness.claim("stick", f"claim.{sticks}"))
        options = {"restartPolicy": "Always"}
        namespace.run(
            harness.pod("limit", limits={f"{driver}/limit": 1, f"{sticks}/limit": 1}, **options),
            harness.pod("claim", claims=["board", "stick"], **options),
        )
        before = holders()
        assert (len(before), len(cluster.devices(twins))) == (4, 2), "the release offers held hardware again"

        install.wait_updatable()
        next(steps, None)
        install.kubectl("rollout", "status", f"daemonset/{install.name}", "--timeout=50s")
        assert install.wait_ready()["spec"]["containers"][0]["image"] == harness.AGENT_IMAGE
        assert install.wait_ready()["spec"]["tolerations"][0] == {"operator": "Exists"}

        cluster.wait_allocatable(f"{twins}/limit", 0)
        namespace.wait_for("the twins to leave the slices", lambda: not cluster.devices(twins))
        assert holders() == before
        for pod in ("limit", "claim"):
            assert namespace.container(pod)["restartCount"] == 0
        namespace.restart_containers("limit", "claim")
        for pod in ("limit", "claim"):
            assert namespace.exec(pod, "ls /dev/upgrade") == pod

        namespace.delete("limit", "claim")
        cluster.wait_allocatable(f"{twins}/limit", 1)
        notes = node.path(f"/var/lib/kubelet/plugins/{driver}/data")
        namespace.wait_for("the releases", lambda: len(list(notes.glob("released-*"))) == 2)
        assert [note.read_text() for note in notes.glob("released-*")] == ["1", "1"]
    finally:
        print(install.describe())  # shown if the test failed
        namespace.delete(*namespace.pods(), force=True)
        install.remove()
