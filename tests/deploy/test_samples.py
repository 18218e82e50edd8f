from devlet.model.names import is_dns_label

CONFIG = """
drivers:
  - {type: mock, name: a.io, domain: b.io, when: {names: ci-*}, resources: {gpu: {}, Big_One: {}}}
  - {type: mock, name: a.io, domain: b.io, resources: {gpu: {}}}
  - {type: volumes, name: v.io}
"""


def test_samples_ask_once_for_each_resource_by_limit(manifests):
    pods = manifests("--samples", config=CONFIG, image="").all("Pod")
    limits = [pod["spec"]["containers"][0]["resources"].get("limits") for pod in pods]
    assert list(filter(None, limits)) == [{"b.io/Big_One": 1}, {"b.io/gpu": 1}]
    names = [pod["metadata"]["name"] for pod in pods]
    assert all(map(is_dns_label, names))
    assert len(set(names)) == len(names) == 5


def test_samples_claim_from_each_class_that_the_manifests_have(manifests):
    printed = manifests("--samples", config=CONFIG)
    templates = {each["metadata"]["name"]: each["spec"]["spec"] for each in printed.all("ResourceClaimTemplate")}
    claimed = [
        templates[claim["resourceClaimTemplateName"]]["devices"]["requests"][0]["exactly"]["deviceClassName"]
        for pod in printed.all("Pod")
        for claim in pod["spec"].get("resourceClaims", ())
    ]
    assert claimed == [each["metadata"]["name"] for each in manifests(config=CONFIG).all("DeviceClass")]


def test_driver_with_no_fixed_resources_says_how_to_ask_by_limit(manifests):
    printed = manifests("--samples", "--api=device-plugin", config="drivers: [{type: volumes, name: v.io}]")
    assert printed.objects == []
    assert "v.io/RESOURCE: 1" in printed.notes


def test_drivers_own_samples_replace_its_usual_ones_and_appear_once(manifests):
    entries = "{type: compute-domain, name: a.io, when: {names: x}}, {type: compute-domain, name: a.io}"
    printed = manifests("--samples", config=f"drivers: [{entries}, {{type: volumes, api: dra}}]")
    assert [each["kind"] for each in printed.objects] == ["ResourceClaimTemplate", "Pod", "ComputeDomain", "Pod"]
    domain, pod = (each["spec"] for each in printed.objects[2:])
    assert pod["resourceClaims"][0]["resourceClaimTemplateName"] == domain["channel"]["resourceClaimTemplate"]["name"]
