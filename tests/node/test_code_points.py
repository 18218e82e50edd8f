"""containerd reads a CDI file as YAML, and the API server and kubectl read what they apply as YAML too."""

import sys

from dev import harness
from devlet.deploy.output import as_yaml

# Every code point of the first plane that a variable can hold, and the first, a middle and the last two of each other.
POINTS = [*range(1, 0xD800), *range(0xE000, 0x10000)]
POINTS += [plane << 16 | low for plane in range(1, 17) for low in (0, 0xF600, 0xFFFE, 0xFFFF)]
# A YAML reader also drops the spaces around what it takes for a line break.
TRICKY = "".join(f" {chr(point)} " for point in [*range(1, 0xA1), 0x2028, 0x2029, 0xFEFF, 0xFFFE, 0xFFFF, 0x1F600])
TEXTS = [TRICKY, *("".join(map(chr, POINTS[start : start + 8000])) for start in range(0, len(POINTS), 8000))]
ENV = {f"TEXT_{number}": text for number, text in enumerate(TEXTS)}

DRIVER = """
import devlet

class Texts(devlet.Driver):
    name = {name!a}

    def discover(self):
        mount = devlet.Mount("/dev/null", {path!a})
        yield devlet.Device("text", "text", shares=2, edits=devlet.Edits({env!a}, mounts=[mount]))

    def prepare(self, allocation):
        allocation.report(allocation.devices[0], data={{"text": {tricky!a}}})
"""


def test_every_code_point_reaches_the_container_and_the_claims_status(cluster, namespace, driver, tmp_path):
    path = "/a\x7f \x85 \x9b \u2028 \uffff \U0001f600"
    (tmp_path / "texts.py").write_text(DRIVER.format(name=driver, env=ENV, path=path, tricky=TRICKY))
    cluster.start_agent(f"{tmp_path}/texts.py:Texts")
    cluster.wait_allocatable(f"{driver}/text", 2)
    namespace.run(harness.pod("limit", limits={f"{driver}/text": 1}))
    namespace.apply(harness.claim("text", driver))
    namespace.run(harness.pod("claim", claims=["text"]))

    for pod in ("limit", "claim"):
        # As hex, because reading a program's output as text would change its line ends.
        environ = bytes.fromhex(namespace.exec(pod, "od -An -v -tx1 /proc/1/environ")).decode()
        found = dict(entry.split("=", 1) for entry in environ.split("\0") if entry)
        assert [name for name, text in ENV.items() if found.get(name) != text] == []
        assert bytes.fromhex(namespace.exec(pod, "printf %s /a?*\\ * | od -An -v -tx1")).decode() == path
    [entry] = namespace.wait_for("the status", lambda: namespace.get("ResourceClaim", "text")["status"].get("devices"))
    assert entry["data"] == {"text": TRICKY}


def test_every_code_point_survives_kubectl_in_a_manifest(node, namespace, tmp_path):
    data = ENV | {f"one-{point}": f"a\n {chr(point)} \nb" for point in [*range(0x100), 0x2028, 0xFEFF, sys.maxunicode]}
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "texts"}, "data": data}
    (tmp_path / "texts.yaml").write_bytes(as_yaml([manifest]).encode())
    node.run("kubectl", "create", "-n", namespace.name, "-f", tmp_path / "texts.yaml")
    found = namespace.get("ConfigMap", "texts")["data"]
    assert [name for name, text in data.items() if found[name] != text] == []
