import re
from pathlib import Path

import pytest
import yaml

import harness

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


@pytest.mark.matrix
def test_tutorials_driver_serves_its_two_pods_from_its_manifests(cluster, image, namespace, tmp_path):
    (tmp_path / "radio.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    objects = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1].replace("busybox:1.37", harness.IMAGE)
    by_limit, claim, by_claim = yaml.safe_load_all(objects)
    install = harness.Install(cluster, "tutorial")
    try:
        install.apply_manifests(f"{tmp_path}/radio.py:Radio")
        agent = install.wait_ready()
        cluster.wait_allocatable("radio.example.com/tuner", 2)

        namespace.apply(claim)
        namespace.run(by_limit, by_claim)

        printed = {"any-radio": ["/dev/radio-r2", "fm"], "air-radio": ["/dev/radio-r1", "air"]}
        namespace.wait_for("their output", lambda: {pod: namespace.logs(pod).split() for pod in printed} == printed)
        namespace.delete(*printed)
        namespace.wait_for("the release", lambda: "switching r1 off" in install.log(agent))
    finally:
        install.remove()
