"""`onReplug` and `evictAfterSeconds` each add their own rights, and only when they are on."""

import pytest

from devlet.model.errors import ConfigError


def config(keys):
    return f"drivers: [{{type: mock, name: a.example.com, api: device-plugin, resources: {{a: {{count: 1}}}}, {keys}}}]"


def test_neither_adds_anything_while_it_is_off(manifests):
    printed = manifests(config=config("onReplug: ignore, evictAfterSeconds: null"))
    assert (printed.rights, printed.pod.get("hostPID")) == (set(), None)
    assert printed.container["securityContext"].keys().isdisjoint({"appArmorProfile"})


def test_restarts_need_signals_and_no_write_to_pods(manifests):
    printed = manifests(config=config("onReplug: restart"))
    assert printed.rights == {("get", "pods"), ("create", "events")}
    assert printed.pod["hostPID"] is True
    assert printed.container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["KILL"]}


def test_eviction_comes_with_its_policy_whether_the_config_or_the_class_asks(manifests, driver):
    by_class = driver(body="evict_after_seconds = 0")
    for printed in manifests(config=config("evictAfterSeconds: 0")), manifests("--api=device-plugin", by_class):
        assert (printed.rights, printed.pod.get("hostPID")) == ({("delete", "pods"), ("create", "events")}, None)
        [rule] = printed.one("ValidatingAdmissionPolicy")["spec"]["matchConstraints"]["resourceRules"]
        assert (rule["operations"], rule["resources"]) == (["DELETE"], ["pods"])


def test_deleting_rejected_pods_comes_with_its_policy_and_only_with_the_device_plugin_api(manifests):
    printed = manifests(config=config("deleteRejectedPods: true"))
    assert printed.rights == {(verb, "pods") for verb in ("list", "watch", "delete")}
    [rule] = printed.one("ValidatingAdmissionPolicy")["spec"]["matchConstraints"]["resourceRules"]
    assert (rule["operations"], rule["resources"]) == (["DELETE"], ["pods"])
    with_claims_only = manifests("--api=dra", config=config("deleteRejectedPods: true"))
    assert "pods" not in {resource for _, resource in with_claims_only.rights}


def test_unknown_value_is_refused_with_the_choices(manifests):
    with pytest.raises(ConfigError, match=r"config.yaml:1.*onReplug.*restart"):
        manifests(config=config("onReplug: true"))
