"""Write the part of the chart that comes from the manifests() of compute-domain. Run this after changing those."""

import json
from pathlib import Path

import yaml

from devlet.config import entry_for
from devlet.deploy.extras import extras
from devlet.deploy.install import Install
from devlet.deploy.needs import Needs
from devlet.deploy.presets import Preset
from devlet.drivers.computedomain import ComputeDomains
from devlet.drivers.computedomain.manifests import manifests
from devlet.drivers.computedomain.names import Names

TARGET = Path(__file__).parents[2] / "chart/devlet/compute-domain.yaml"
HEAD = "# Written by dev/scripts/generate_chart.py: do not edit. templates/_domains.tpl fills in each $WORD.\n"


class Placeholders(Names):
    def program(self, name: str) -> str:
        return f"$SLUG-{name}"


def text() -> str:
    asked, resources = manifests(Placeholders("$DRIVER")), ComputeDomains.fixed_resources
    driver = Needs(entry_for(ComputeDomains, name="domain.example.com"), ("dra",), resources, asked)
    install = Install(
        name="$RELEASE", namespace="$NAMESPACE", image="$IMAGE", api=None, preset=Preset(), drivers=[driver], files={}
    )
    needs = {
        "apis": driver.apis,
        "resources": resources,
        "mounts": asked.mounts,
        "labelsNode": asked.labels_node,
        "rules": asked.rules,
        "objects": list(extras(install)),
    }
    # Through JSON, so that it has no tuples and no anchors.
    return HEAD + yaml.safe_dump(json.loads(json.dumps(needs)), sort_keys=False, default_flow_style=None, width=120)


if __name__ == "__main__":
    TARGET.write_text(text())
