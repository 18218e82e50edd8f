import shlex
import sys

import pytest
import yaml

from dev import harness
from dev.harness.versions import from_v1
from devlet.cli.new import new
from tests import tutorial


@pytest.mark.matrix
@pytest.mark.slow
def test_tutorials_commands_deploy_its_driver_and_serve_its_two_pods(cluster, image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new.callback("radio")
    tutorial.edit(project := tmp_path / "radio")
    served = cluster.api.version_of("DeviceClass")
    for name, text in zip(["air.yaml", "any.yaml"], tutorial.blocks("yaml"), strict=True):
        objects = yaml.safe_load_all(text.replace("busybox:1.37", harness.IMAGE))
        written = [from_v1(each, served) if each["kind"] == "ResourceClaim" else each for each in objects]
        (project / name).write_text(yaml.safe_dump_all(written))
    pods, install = harness.Namespace(cluster, "default"), harness.Namespace(cluster, "devlet-system")

    def run(line):
        line = line.replace("registry.example.com/devlet:0.1.0", harness.AGENT_IMAGE)
        manifests = f"{shlex.quote(sys.executable)} -m devlet manifests --resource-api {served.partition('/')[2]}"
        line = line.replace("devlet manifests", manifests)
        return cluster.node.run("bash", "-ec", f"cd {shlex.quote(str(project))}; {line}", timeout=150)

    lines = "".join(block for block in tutorial.blocks("sh") if "kubectl" in block).splitlines()
    assert sum(" # " in line for line in lines) == 3
    try:
        for line in lines:
            if comment := line.partition(" # ")[2]:
                shown = [part for part in comment.split(", ") if not part.startswith("if ")]
                install.wait_for(line, lambda line=line, shown=shown: all(map(run(line).__contains__, shown)))
            else:
                run(line)
    finally:
        print(pods.describe())
        pods.delete("air-radio", "any-radio")
        run("kubectl delete --ignore-not-found -f install.yaml")
