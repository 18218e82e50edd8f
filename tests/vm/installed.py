"""The config that the agent in the guest is installed with, and the pods that ask for its devices."""

import re
import textwrap
from pathlib import Path

from dev import harness

HOST = "home.example.com"
VOLUMES = "volumes.example.com"
JOURNAL = "journal.example.com"
APIS = ("limit", "claim")

_MANUAL = (Path(__file__).parents[2] / "docs/host.md").read_text()


def recipe(start):
    """The block of docs/host.md that starts with this text, as the page has it."""
    [block] = (each for each in re.findall(r"```yaml\n(.*?)```", _MANUAL, re.DOTALL) if each.startswith(start))
    return block


def config_text():
    resources = [
        "adapter: {usb: {vendor: 0403, product: 6001}, ttyPath: /dev/adapter}\n",
        "vfio: {pci: {driver: vfio-pci}}\n",
        recipe("camera: {path: /dev/v4l/by-path/"),
        recipe("capture:"),
        recipe("video: {path:"),
    ]
    entries = f"""\
drivers:
- type: {Path(__file__).with_name("journal_driver.py")}:Journal
  deleteRejectedPods: true
- {{type: volumes, name: {VOLUMES}, allowedNamespaces: {{vol-*: [test-*]}}}}
- type: host
  name: {HOST}
  onReplug: restart
  resources:
"""
    return entries + textwrap.indent("".join(resources), "    ")


def ask_for(namespace, pod, api, driver, resource):
    """Make the pod ask for one device of that resource, by a limit or by a claim."""
    resources = pod["spec"]["containers"][0]["resources"]
    if api == "limit":
        resources["limits"][f"{driver}/{resource}"] = 1
        return
    claim = f"{pod['metadata']['name']}-{resource}"
    # Volumes come and go, so they have one class between them.
    device_class = driver if driver == VOLUMES else f"{resource}.{driver}"
    namespace.apply(harness.claim(claim, device_class, cel=f"device.attributes['{driver}'].resource == '{resource}'"))
    pod["spec"]["resourceClaims"].append({"name": claim, "resourceClaimName": claim})
    resources["claims"].append({"name": claim})


def pod_with(namespace, api, driver, *resources, name=None, python=None, **options):
    """A pod that asks for one device of each resource. Unless it has a `name`, it is named after the API.

    With `python`, the pod runs that program in the agent's image, which has an interpreter.
    """
    pod = harness.pod(name or api, **options)
    for resource in resources:
        ask_for(namespace, pod, api, driver, resource)
    if python:
        pod["spec"]["containers"][0] |= {"image": harness.AGENT_IMAGE, "command": ["python", "-Sc", python]}
    return pod


def output_of(namespace, pod):
    """Run the pod to its end, and return the lines that it printed. The pod is deleted, which frees its devices."""
    name = pod["metadata"]["name"]
    namespace.apply(pod)
    phase = namespace.wait_for(
        f"pod {name} to end", lambda: {namespace.get("Pod", name)["status"]["phase"]} & {"Succeeded", "Failed"}
    )
    assert phase == {"Succeeded"}, f"{namespace.describe()}\n{namespace.logs(name)}"
    lines = namespace.logs(name).splitlines()
    namespace.delete(name)
    return lines
