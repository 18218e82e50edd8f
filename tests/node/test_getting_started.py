"""The steps of docs/getting-started.md, as the page has them."""

import shlex
import sys

import pytest
import yaml

from dev import harness
from dev.harness.versions import from_v1
from tests.getting_started import FILES, missing, steps

PODS = ("by-limit", "by-claim", "typo")


@pytest.mark.slow
def test_steps_give_two_pods_the_device_and_print_what_the_page_shows(cluster, node, image, tmp_path):
    # The node's own /dev has a copy of the machine's /dev/fuse, if there is one. No step opens it.
    node.run("sh", "-c", "test -c /dev/fuse || mknod /dev/fuse c 10 229")
    served = cluster.api.version_of("DeviceClass")
    for name, text in FILES.items():
        objects = yaml.safe_load_all(text.replace("busybox:1.37", harness.IMAGE))
        written = [from_v1(each, served) if each.get("kind") == "ResourceClaim" else each for each in objects]
        (tmp_path / name).write_text(yaml.safe_dump_all(written))
    pods = harness.Namespace(cluster, "default")

    def run(line):
        line = line.replace("registry.example.com/devlet:0.1.0", harness.AGENT_IMAGE)
        line = line.replace("devlet manifests", f"devlet manifests --resource-api {served.partition('/')[2]}")
        if "doctor --pod" in line:
            line += " || test $? = 1"  # the status of a finding
        set_up = f'cd {shlex.quote(str(tmp_path))}; devlet() {{ {shlex.quote(sys.executable)} -m devlet "$@"; }}'
        printed = node.run("bash", "-ec", f"{set_up}; {line}", timeout=150)
        print(f"$ {line}\n{printed}")
        return printed

    # The `image` fixture and the tests' own environment stand in for the first step.
    (install_command, _), (build_image, _), *rest = steps()
    assert "pip install" in install_command
    assert build_image.startswith("docker ")
    try:
        for line, shown in rest:
            if shown:
                pods.wait_for(f"the output of {line}", lambda line=line, shown=shown: not missing(shown, run(line)))
            else:
                run(line)
        assert set(pods.pods()).isdisjoint(PODS)
        assert cluster.api.find("DaemonSet", "devlet-system") == []
        cluster.wait_allocatable("devices.example.com/fuse", 0)
    finally:
        pods.delete(*PODS)
        run("test ! -s devlet-install.yaml || kubectl delete --ignore-not-found -f devlet-install.yaml")
