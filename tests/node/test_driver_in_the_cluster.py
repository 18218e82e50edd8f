"""`self.kube`, programs and events, against a real API server."""

import sys

from dev import harness

DRIVER = """
from dataclasses import dataclass
import devlet

@dataclass
class Settings:
    namespace: str

async def mirror(driver):
    kube, namespace = driver.kube, driver.settings.namespace
    assert await kube.get("v1", "ConfigMap", "absent", namespace) is None
    await kube.delete("v1", "ConfigMap", "absent", namespace)

    def config_map(name, **metadata):
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace, **metadata}}

    await kube.apply(config_map("a", labels={"seen": "yes"}))
    async for found in kube.watch("v1", "ConfigMap", namespace, labels="seen"):
        names = [each["metadata"]["name"] for each in found]
        print(names, flush=True)
        if names == ["a"]:
            await kube.apply(config_map("b", labels={"seen": "yes"}))
        elif names == ["a", "b"]:
            await kube.delete("v1", "ConfigMap", "a", namespace)
        else:
            break
    print([node["kind"] for node in await kube.list("v1", "Node")])
    try:
        await kube.apply(config_map("Not Valid"))
    except devlet.KubeError as error:
        print(error.status)

class Faulty(devlet.Driver):
    settings: Settings
    programs = {"mirror": mirror}

    def discover(self):
        yield devlet.Device("d0", "card", fault="too hot")
"""


def test_program_reads_writes_and_watches_objects(node, namespace, driver, config, tmp_path):
    (tmp_path / "faulty.py").write_text(DRIVER)
    file = config({"type": "faulty.py:Faulty", "name": driver, "namespace": namespace.name})

    printed = node.run(sys.executable, "-m", "devlet", "run", "--config", file, "--program", "mirror")

    assert printed.splitlines() == ["['a']", "['a', 'b']", "['b']", "['Node']", "422"]


def test_failed_device_is_an_event_that_kubectl_shows_on_the_node(cluster, node, namespace, driver, config, tmp_path):
    (tmp_path / "faulty.py").write_text(DRIVER)
    cluster.start_agent("--config", config({"type": "faulty.py:Faulty", "name": driver, "namespace": namespace.name}))

    message = f"device d0 of {driver} on {node.name} is unusable: too hot"
    harness.wait_for("the event", lambda: message in node.run("kubectl", "describe", "node", node.name))
