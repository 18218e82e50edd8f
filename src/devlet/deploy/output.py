"""The text that `devlet manifests` prints: Kubernetes objects, or values for the Helm chart that contain them.

The YAML must mean the same to kubectl and Helm as to PyYAML, so strings on which parsers disagree are quoted.

The values hold the finished objects as one string, because Helm would merge a map with earlier values, drop its nulls
and turn its integers into floats. Nothing in that string is a template or a placeholder. The objects are right only for
the release name, namespace and options that they were made for, so those are recorded with them, under one checksum.
chart/devlet/templates/_check.tpl refuses values that do not match.
"""

import hashlib
import importlib.metadata
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import yaml

from devlet.deploy.install import Install, Object
from devlet.deploy.objects import installed_objects, pod_containers
from devlet.model.allocation import DRA

# kubectl's parser reads more unquoted words as booleans and numbers than PyYAML does, such as y and 1e3.
_MAYBE_NOT_A_STRING = re.compile(r"[yYnN]|[-+.]*[0-9].*", re.DOTALL)
# Parsers disagree on whether these characters end a line.
_UNUSUAL_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    quoted = _UNUSUAL_LINE_BREAK.search(text) or ("\n" not in text and _MAYBE_NOT_A_STRING.fullmatch(text))
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"' if quoted else "|" if "\n" in text else None)


_Dumper.add_representer(str, _represent_string)
_Dumper.add_multi_representer(str, _represent_string)


def as_yaml(objects: Iterable[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=math.inf, allow_unicode=True)


def helm_values(install: Install, options: Mapping[str, str | bool | None]) -> str:
    """`options` has the command's options, under the names of the chart's values, such as `kubeletDir`."""
    # A Helm release is stored in its namespace, and so cannot create it. The chart fills in each empty image.
    objects = installed_objects(replace(install, image=""), with_namespace=False)
    generated = {
        "version": importlib.metadata.version("devlet"),
        "name": install.name,
        "namespace": install.namespace,
        "resourceApi": install.resource_api if install.serving(DRA) else "",
        "options": {key: value for key, value in options.items() if value},
        "fileChecksums": {name: _sha256(text) for name, text in install.files.items()},
        "objects": [
            {"runsDevlet": any(c.get("image") == "" for c in pod_containers(each)[1]), "yaml": as_yaml([each])}
            for each in objects
        ],
    }
    text = as_yaml([generated])
    values: Object = {"image": install.image} if install.image else {}
    values["generated"] = {"checksum": _sha256(text), "text": text}
    return "# Written by 'devlet manifests --helm-values'. To change `generated`, run that again.\n" + as_yaml([values])


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
