"""What the doctor says of compute domains when they do not work. tests/node has the cases in which they do."""

import re

import pytest

from dev import harness
from devlet.config import entry_for
from devlet.drivers.computedomain import ComputeDomains
from devlet.model.errors import ConfigError
from tests.doctor.hosts import equip, examine, having
from tests.doctor.test_pod import add_pod, why  # noqa: F401

DRIVER = "domain.example.com"
DOMAINS = f"/apis/{DRIVER}/v1/namespaces/default/computedomains"
DEPLOYMENTS = "/apis/apps/v1/deployments"


def found(results):
    return {each.check: each.message for each in having(results, "finding")}


@pytest.fixture
def lists(node, monkeypatch):
    """By path, the lists of the API groups that the simulator lacks. None stands for one that is forbidden."""
    served, route = {}, node.api._route

    def answer(call, request):
        if served.get(request.path, []) is None:
            return 403, {"message": "it is forbidden"}
        return (200, {"items": served[request.path]}) if request.path in served else route(call, request)

    monkeypatch.setattr(node.api, "_route", answer)
    return served


@pytest.fixture
def domain(node, lists):
    metadata = {"name": "job", "namespace": "default", "uid": "u1"}
    domain = {"metadata": metadata, "spec": {"channel": {"resourceClaimTemplate": {"name": "channel"}}}}
    controller = {"metadata": {"name": "domain-example-com-controller", "namespace": "home"}, "status": {}}
    lists |= {DOMAINS: [domain], DEPLOYMENTS: [controller]}
    node.api.objects["deviceclasses"].append(harness.device_class(f"channel.{DRIVER}"))
    return domain


@pytest.mark.parametrize("name", ["domains", "k8s.io", "domain.k8s.io", "a.kubernetes.io"])
def test_name_must_be_fit_for_an_api_group(name):
    with pytest.raises(ConfigError, match=f"'{name}' cannot be the API group"):
        entry_for(ComputeDomains, name=name)


async def test_node_check_finds_that_the_manifests_were_not_applied(node, lists):
    equip(node)
    lists[DEPLOYMENTS] = []
    node.api.forbid("patch", "nodes")
    results = found(await examine(node, entry_for(ComputeDomains, name=DRIVER)))
    assert results.keys() == {"permissions", "definitions", "controller"}
    assert "patch nodes" in results["permissions"]
    assert "ComputeDomain, ComputeDomainMember" in results["definitions"]
    assert "domain-example-com-controller" in results["controller"]


async def test_missing_template_is_traced_to_its_domains_controller(node, domain, why):  # noqa: F811
    add_pod(node, templates=["channel"])
    results = {each.check: each for each in having(await why(), "finding")}
    assert "default/job" in results["domain"].message
    assert "kubectl -n home logs deployment/domain-example-com-controller" in results["controller"].fix


async def test_domains_that_the_user_may_not_list_are_not_checked(node, domain, lists, why):  # noqa: F811
    add_pod(node, templates=["channel"])
    lists[DOMAINS] = None
    assert "domain" in [each.check for each in having(await why(), "not-checked")]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({}, "default/job .* node-1"),
        ({"domainUid": "u0"}, "default/job .*replaced"),
        ({"domainNamespace": "other"}, "other/job .*namespace"),
    ],
)
async def test_scheduled_pod_is_told_why_its_domain_does_not_take_it(node, domain, why, parameters, named):  # noqa: F811
    domain["status"] = {"conditions": [{"status": "False", "reason": "WaitingForNodes"}]}
    claim = harness.claim("want", DRIVER, parameters={"domainName": "job", "domainUid": "u1", **parameters})
    result = {"request": "device", "driver": DRIVER, "pool": node.name, "device": "channel-0"}
    claim["metadata"]["namespace"], claim["status"] = "default", {"allocation": {"devices": {"results": [result]}}}
    node.api.claims["default", "want"] = claim
    add_pod(node, claims=["want"], nodeName=node.name)
    assert re.search(named, found(await why())["domain"])
