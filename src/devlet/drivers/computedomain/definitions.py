"""The two kinds of object that compute domains add to a cluster."""

from devlet.drivers.computedomain.names import DOMAIN, MEMBER, Names, Object

# So that a status stays well under the size that etcd takes.
_NODES_LIMIT = 4096
_TEXT = {"type": "string"}
_ADDRESS = {"type": "string", "maxLength": 45, "pattern": "^[0-9a-f.:]+$"}
_NAME = {
    "type": "string",
    "maxLength": 253,
    "pattern": r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$",
}
_CLIQUE = {"type": "string", "maxLength": 63, "pattern": "^[-A-Za-z0-9_.]*$"}
_STATE = {"type": "string", "enum": ["Ready", "NotReady"]}
_COUNT = {"type": "integer", "minimum": 0, "maximum": _NODES_LIMIT}


def _record(*required: str, **properties: Object) -> Object:
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


def _list(items: Object) -> Object:
    return {"type": "array", "items": items}


def _definition(names: Names, kind: str, schema: Object, columns: dict[str, tuple[str, str]], **more: Object) -> Object:
    columns = {**columns, "Age": ("date", ".metadata.creationTimestamp")}
    version = {
        "name": "v1",
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
        "additionalPrinterColumns": [
            {"name": name, "type": type, "jsonPath": path} for name, (type, path) in columns.items()
        ],
        **more,
    }
    plural = f"{kind.lower()}s"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.driver}"},
        "spec": {
            "group": names.driver,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


def domain_definition(names: Names) -> Object:
    channel = _record(
        "resourceClaimTemplate",
        resourceClaimTemplate=_record(
            "name", name={**_NAME, "description": "The template to make, for the job's pods."}
        ),
        allocationMode={**_TEXT, "enum": ["Single", "All"], "default": "Single", "description": "Of IMEX channels."},
    )
    count = {**_COUNT, "default": 0, "description": "No pod starts until this many nodes have joined."}
    fixed = {"rule": "self == oldSelf", "message": "a domain cannot be changed; make a new one"}
    pods = _list(_record("name", "ipAddress", name=_NAME, ipAddress=_ADDRESS))
    node = _record(
        "name",
        "index",
        "status",
        name=_NAME,
        index=_COUNT,
        status=_STATE,
        ipAddress=_ADDRESS,
        cliqueID=_CLIQUE,
        pods=pods,
    )
    condition = _record(
        "type", "status", **dict.fromkeys(("type", "status", "reason", "message", "lastTransitionTime"), _TEXT)
    )
    schema = _record(
        "spec",
        spec={**_record("channel", numNodes=count, channel=channel), "x-kubernetes-validations": [fixed]},
        status=_record(status=_STATE, readyNodes=_COUNT, nodes=_list(node), conditions=_list(condition)),
    )
    columns = {
        "Status": ("string", ".status.status"),
        "Ready": ("integer", ".status.readyNodes"),
        "Nodes": ("integer", ".spec.numNodes"),
        "Template": ("string", ".spec.channel.resourceClaimTemplate.name"),
        "Message": ("string", ".status.conditions[0].message"),
    }
    return _definition(names, DOMAIN, schema, columns, subresources={"status": {}})


def member_definition(names: Names) -> Object:
    fields: dict[str, Object] = {
        "nodeName": _NAME,
        "ipAddress": _ADDRESS,
        "podUID": _TEXT,
        "cliqueID": _CLIQUE,
        "ready": {"type": "boolean"},
    }
    columns = {
        "Node": ("string", ".spec.nodeName"),
        "Address": ("string", ".spec.ipAddress"),
        "Ready": ("boolean", ".spec.ready"),
    }
    return _definition(
        names, MEMBER, _record("spec", spec=_record("nodeName", "ipAddress", "podUID", **fields)), columns
    )
