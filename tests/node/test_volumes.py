import os
import re
from pathlib import Path

import pytest
import yaml

from dev import harness
from dev.harness.objects import IMAGE

MANUAL = (Path(__file__).parents[2] / "docs/volumes.md").read_text()
RECIPE = MANUAL.partition("## Give a pod")[2].partition("\n## ")[0]
LINK = "/dev/disk/by-id/virtio-vol-ab12c"


@pytest.fixture
def attach(node, loop):
    """Does udev's part. The device file has a name that sysfs does not know, so only its number can identify it."""
    number = os.stat(loop[0]).st_rdev

    def attach():
        node.run("mknod", "/dev/cloud-disk", "b", str(os.major(number)), str(os.minor(number)))
        node.path(LINK).parent.mkdir(parents=True, exist_ok=True)
        node.path(LINK).symlink_to("../../cloud-disk")

    yield attach
    node.run("rm", "-f", LINK, "/dev/cloud-disk")


@pytest.mark.slow
def test_pods_of_the_recipe_write_to_an_attached_disk_through_each_api(
    cluster, node, loop, attach, namespace, driver, config, plugin_sockets
):
    text = RECIPE.replace("volumes.example.com", driver).replace("busybox:1.37", IMAGE)
    text = text.replace("[default]", f"[{namespace.name}]")
    blocks = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    [settings], by_limit, by_claim = [list(yaml.safe_load_all(block)) for block in blocks]
    cluster.start_agent("--config", config(*settings["drivers"]))
    idle = plugin_sockets()

    attach()
    for sector, objects in enumerate([by_limit, by_claim]):
        cluster.wait_allocatable(f"{driver}/vol-ab12c", 1)
        name = objects[-1]["metadata"]["name"]
        write = f"; test -b {LINK}; printf {name} | dd of={LINK} bs=512 seek={sector} conv=notrunc,fsync"
        objects[-1]["spec"]["containers"][0]["command"][-1] += write
        namespace.apply(*objects)
        namespace.wait_phase(name, "Succeeded")
        namespace.delete(name)

    with loop[1].open("rb") as disk:
        assert [disk.read(512).rstrip(b"\0") for _ in range(2)] == [b"by-limit", b"by-claim"]

    cluster.wait_allocatable(f"{driver}/vol-ab12c", 1)
    node.path(LINK).unlink()
    cluster.wait_allocatable(f"{driver}/vol-ab12c", 0)
    harness.wait_for("the volume's server to stop", lambda: plugin_sockets() == idle)
