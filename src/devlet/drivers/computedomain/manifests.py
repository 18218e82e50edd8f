"""The objects that `devlet manifests` installs for compute domains.

These are the CRDs of ComputeDomain and ComputeDomainMember, the controller's Deployment, and the PodTemplate from which
the controller makes each domain's DaemonSet. The agent, the controller and the daemons each have a service account with
only the permissions that they need. All daemons share one account, so an admission policy limits each daemon to
registering its own pod, on its own node, in its own domain.
"""

from collections.abc import Iterator, Sequence

import devlet
from devlet.drivers.computedomain.names import CHANNEL, DAEMON, DOMAIN, DRIVER_VARIABLE, MEMBER, Names, Object
from devlet.model.kube import restricted_context
from devlet.model.names import dns_label

_RBAC = "rbac.authorization.k8s.io"
_READ = ("list", "watch")
_PORT = 8080

# This keeps a domain's status well under etcd's limit on the size of an object.
_NODES_LIMIT = 4096
# Parts of the CRDs' schemas.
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


def _in_token(key: str) -> str:
    """A CEL expression for a fact in the caller's token. It is empty unless the token is bound to a pod."""
    return f'request.userInfo.extra[?"authentication.kubernetes.io/{key}"][0].orValue("")'


def _rule(group: str, resource: str, *verbs: str) -> Object:
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}


def _object(api_version: str, kind: str, name: str, **body: object) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def _account(name: str, *, cluster_wide: Sequence[Object], namespaced: Sequence[Object]) -> Iterator[Object]:
    """A service account with one set of rules for the whole cluster, and another for devlet's namespace."""
    yield _object("v1", "ServiceAccount", name)
    for kind, rules in (("ClusterRole", cluster_wide), ("Role", namespaced)):
        yield _object(f"{_RBAC}/v1", kind, name, rules=rules)
        role, subjects = {"apiGroup": _RBAC, "kind": kind, "name": name}, [{"kind": "ServiceAccount", "name": name}]
        yield _object(f"{_RBAC}/v1", f"{kind}Binding", name, roleRef=role, subjects=subjects)


def _pod(names: Names, program: str, security: Object, **spec: object) -> Object:
    """A pod template for one program. `devlet manifests` adds the image and the config to its container."""
    own = {"POD_IP": "status.podIP", "POD_UID": "metadata.uid"}
    env = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in own.items()]
    container = {
        "name": program,
        "args": ["run", f"--program={program}"],
        "env": [*env, {"name": DRIVER_VARIABLE, "value": names.driver}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
            **security,
        },
    }
    name = names.program(program)
    return {
        "metadata": {"labels": {"app.kubernetes.io/name": name}},
        "spec": {"serviceAccountName": name, "enableServiceLinks": False, "containers": [container], **spec},
    }


def _controller_objects(names: Names) -> Iterator[Object]:
    name, group = names.program("controller"), names.driver
    cluster_wide = [
        _rule(group, "computedomains", *_READ, "patch"),
        _rule(group, "computedomains/status", "patch"),
        _rule("resource.k8s.io", "resourceclaimtemplates", "get", *_READ, "create", "delete"),
        _rule("", "nodes", *_READ),
        _rule("", "pods", *_READ),
    ]
    namespaced = [
        _rule(group, "computedomainmembers", *_READ, "delete"),
        _rule("apps", "daemonsets", "get", *_READ, "create", "delete"),
        _rule("", "secrets", "create"),
        _rule("", "podtemplates", "get"),
        _rule("coordination.k8s.io", "leases", "get", "create", "patch"),
    ]
    yield from _account(name, cluster_wide=cluster_wide, namespaced=namespaced)
    nobody = {"runAsUser": 65534, "runAsGroup": 65534, "runAsNonRoot": True, "readOnlyRootFilesystem": True}
    linux = {"kubernetes.io/os": "linux"}
    pod = _pod(names, "controller", nobody, priorityClassName="system-cluster-critical", nodeSelector=linux)
    container = pod["spec"]["containers"][0]
    container["args"].append(f"--listen=:{_PORT}")
    container["ports"] = [{"name": "http", "containerPort": _PORT}]
    probe = {"httpGet": {"path": "/healthz", "port": "http"}, "periodSeconds": 20, "timeoutSeconds": 10}
    container["livenessProbe"] = {**probe, "initialDelaySeconds": 20, "failureThreshold": 3}
    spec = {"replicas": 1, "selector": {"matchLabels": pod["metadata"]["labels"]}, "template": pod}
    yield _object("apps/v1", "Deployment", name, spec=spec)


def _daemon_objects(names: Names) -> Iterator[Object]:
    name, group = names.program(DAEMON), names.driver
    cluster_wide, namespaced = (
        [_rule(group, "computedomains", *_READ)],
        [_rule(group, "computedomainmembers", "create", "patch")],
    )
    yield from _account(name, cluster_wide=cluster_wide, namespaced=namespaced)
    # The daemon runs as root because root owns its folder on the node. It has no capabilities.
    root = {"runAsUser": 0, "runAsGroup": 0, "seLinuxOptions": {"type": "spc_t"}}
    pod = _pod(names, DAEMON, root, priorityClassName="system-node-critical", tolerations=[{"operator": "Exists"}])
    yield _object("v1", "PodTemplate", name, template=pod)
    match = {
        "apiGroups": [group],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["computedomainmembers"],
    }
    both, uid = "[object, oldObject].all(each, each == null || ", f'dyn(each).metadata.labels["{names.domain_label}"]'
    # A DaemonSet's pods are named after it, so the pod's name in the token shows which domain the daemon belongs to.
    own_domain = f'{_in_token("pod-name")}.startsWith("{names.daemon("")}" + {uid} + "-")'
    checks = {
        f"{both}each.spec.nodeName == {_in_token('node-name')})": "only the node that it runs on",
        f"{both}{own_domain} && each.metadata.name.startsWith({uid}))": "only in its own domain",
        f"object.spec.podUID == {_in_token('pod-uid')}": "only its own pod",
    }
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [match]},
        "matchConditions": [{"name": "daemon", "expression": f'request.userInfo.username.endsWith(":{name}")'}],
        "validations": [
            {"expression": cel, "message": f"a daemon may register {what}"} for cel, what in checks.items()
        ],
    }
    admission = "admissionregistration.k8s.io/v1"
    yield _object(admission, "ValidatingAdmissionPolicy", name, spec=policy)
    yield _object(
        admission, "ValidatingAdmissionPolicyBinding", name, spec={"policyName": name, "validationActions": ["Deny"]}
    )


def _object_schema(*required: str, **properties: Object) -> Object:
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


def _array_schema(items: Object) -> Object:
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


def _domain_definition(names: Names) -> Object:
    channel = _object_schema(
        "resourceClaimTemplate",
        resourceClaimTemplate=_object_schema(
            "name", name={**_NAME, "description": "The template to make, for the job's pods."}
        ),
        allocationMode={**_TEXT, "enum": ["Single", "All"], "default": "Single", "description": "Of IMEX channels."},
    )
    count = {**_COUNT, "default": 0, "description": "No pod starts until this many nodes have joined."}
    fixed = {"rule": "self == oldSelf", "message": "a domain cannot be changed; make a new one"}
    pods = _array_schema(_object_schema("name", "ipAddress", name=_NAME, ipAddress=_ADDRESS))
    node = _object_schema(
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
    condition = _object_schema(
        "type", "status", **dict.fromkeys(("type", "status", "reason", "message", "lastTransitionTime"), _TEXT)
    )
    schema = _object_schema(
        "spec",
        spec={**_object_schema("channel", numNodes=count, channel=channel), "x-kubernetes-validations": [fixed]},
        status=_object_schema(
            status=_STATE, readyNodes=_COUNT, nodes=_array_schema(node), conditions=_array_schema(condition)
        ),
    )
    columns = {
        "Status": ("string", ".status.status"),
        "Ready": ("integer", ".status.readyNodes"),
        "Nodes": ("integer", ".spec.numNodes"),
        "Template": ("string", ".spec.channel.resourceClaimTemplate.name"),
        "Message": ("string", ".status.conditions[0].message"),
    }
    return _definition(names, DOMAIN, schema, columns, subresources={"status": {}})


def _member_definition(names: Names) -> Object:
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
        names, MEMBER, _object_schema("spec", spec=_object_schema("nodeName", "ipAddress", "podUID", **fields)), columns
    )


def _samples(names: Names) -> list[Object]:
    """A claim for a channel must come from a domain's template, so the sample is a domain with one pod."""
    name = dns_label(f"domain.{names.driver}")
    container = {
        "name": "sample",
        "image": "busybox:1.37",
        "command": ["sh", "-c", "env; cat $COMPUTE_DOMAIN_NODES; exec sleep 86400"],
        "resources": {"claims": [{"name": CHANNEL}]},
        "securityContext": restricted_context(),
    }
    claims = [{"name": CHANNEL, "resourceClaimTemplateName": name}]
    pod = {"terminationGracePeriodSeconds": 1, "resourceClaims": claims, "containers": [container]}
    domain = {"numNodes": 1, "channel": {"resourceClaimTemplate": {"name": name}}}
    return [_object(names.api_version, DOMAIN, name, spec=domain), _object("v1", "Pod", name, spec=pod)]


def manifests(names: Names) -> devlet.Manifests:
    return devlet.Manifests(
        mounts=[],
        rules=[_rule(names.driver, "computedomains", "get", *_READ)],
        objects=[
            _domain_definition(names),
            _member_definition(names),
            *_daemon_objects(names),
            *_controller_objects(names),
        ],
        samples=_samples(names),
        labels_node=True,
    )
