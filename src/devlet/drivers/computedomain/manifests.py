"""What a cluster needs for compute domains. Each of the three programs has an account and rights of its own."""

from collections.abc import Iterator, Sequence

import devlet
from devlet.drivers.computedomain.definitions import domain_definition, member_definition
from devlet.drivers.computedomain.names import DAEMON, DRIVER_VARIABLE, Names, Object

_RBAC = "rbac.authorization.k8s.io"
_READ = ("list", "watch")
_PORT = 8080


def _in_token(key: str) -> str:
    """CEL. Only a token that is bound to a pod has these."""
    return f'request.userInfo.extra[?"authentication.kubernetes.io/{key}"][0].orValue("")'


def _rule(group: str, resource: str, *verbs: str) -> Object:
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}


def _object(api_version: str, kind: str, name: str, **body: object) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def _account(name: str, *, everywhere: Sequence[Object], at_home: Sequence[Object]) -> Iterator[Object]:
    yield _object("v1", "ServiceAccount", name)
    for kind, rules in (("ClusterRole", everywhere), ("Role", at_home)):
        yield _object(f"{_RBAC}/v1", kind, name, rules=rules)
        role, subjects = {"apiGroup": _RBAC, "kind": kind, "name": name}, [{"kind": "ServiceAccount", "name": name}]
        yield _object(f"{_RBAC}/v1", f"{kind}Binding", name, roleRef=role, subjects=subjects)


def _pod(names: Names, program: str, security: Object, **spec: object) -> Object:
    """devlet's manifests give the container its image and the config."""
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


def _controller(names: Names) -> Iterator[Object]:
    name, group = names.program("controller"), names.driver
    everywhere = [
        _rule(group, "computedomains", *_READ, "patch"),
        _rule(group, "computedomains/status", "patch"),
        _rule("resource.k8s.io", "resourceclaimtemplates", "get", *_READ, "create", "delete"),
        _rule("", "nodes", *_READ),
        _rule("", "pods", *_READ),
    ]
    at_home = [
        _rule(group, "computedomainmembers", *_READ, "delete"),
        _rule("apps", "daemonsets", "get", *_READ, "create", "delete"),
        _rule("", "secrets", "create"),
        _rule("", "podtemplates", "get"),
        _rule("coordination.k8s.io", "leases", "get", "create", "patch"),
    ]
    yield from _account(name, everywhere=everywhere, at_home=at_home)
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


def _daemon(names: Names) -> Iterator[Object]:
    name, group = names.program(DAEMON), names.driver
    everywhere, at_home = (
        [_rule(group, "computedomains", *_READ)],
        [_rule(group, "computedomainmembers", "create", "patch")],
    )
    yield from _account(name, everywhere=everywhere, at_home=at_home)
    # Root with no capabilities, as its folder on the node is root's.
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
    # A DaemonSet's pods are named after it.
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


def manifests(names: Names) -> devlet.Manifests:
    return devlet.Manifests(
        rules=[_rule(names.driver, "computedomains", "get", *_READ)],
        objects=[domain_definition(names), member_definition(names), *_daemon(names), *_controller(names)],
        labels_node=True,
    )
