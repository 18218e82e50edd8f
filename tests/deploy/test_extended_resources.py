import pytest

from devlet.model.errors import ConfigError

CONFIG = """\
drivers:
  - type: mock
    name: a.io
    api: dra
    resources: {gpu: {}, nic: {}}
    extendedResources: {gpu: a.io/gpu}
  - {type: mock, name: b.io, resources: {gpu: {}}}
  - {type: volumes, name: v.io, extendedResources: {vol-1: b.io/vol-1}}
"""


def test_classes_carry_the_names_and_samples_ask_for_them(manifests):
    classes = manifests(config=CONFIG).all("DeviceClass")
    assert {each["metadata"]["name"]: each["spec"].get("extendedResourceName") for each in classes} == {
        "gpu.a.io": "a.io/gpu",
        "nic.a.io": None,
        "gpu.b.io": None,
        "v.io": None,
        "vol-1.v.io": "b.io/vol-1",
    }
    assert "a.io/gpu: 1" in manifests("--samples", config=CONFIG).text


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("api: dra", "api: both", [], "2: .* gives a.io/gpu to DRA, but a.io serves a.io through the Device Plugin"),
        ("", "", ["--api=both"], "2: .* gives a.io/gpu to DRA"),
        ("a.io/gpu", "b.io/gpu", [], "2: .* but b.io serves b.io through"),
        ("a.io/gpu", "v.io/any", [], "2: .* but v.io serves v.io through"),
        ("", "", ["--api=device-plugin"], "2: extendedResources needs DRA"),
        ("", "", ["--resource-api=v1alpha3"], "2: extendedResources needs Kubernetes 1.34"),
        ("gpu: a.io", "tpu: a.io", [], "2: extendedResources names 'tpu'; use one of gpu, nic"),
        ("b.io/vol-1", "a.io/gpu", [], "8: .* gives a.io/gpu to a second class"),
        ("a.io/gpu", "gpu", [], "6: .* no pod can ask for 'gpu'; write it like"),
        ("a.io/gpu", "kubernetes.io/gpu", [], "6: .* Kubernetes reserves"),
    ],
)
def test_name_that_would_not_work_is_refused(manifests, old, new, flags, message):
    with pytest.raises(ConfigError, match=rf"config\.yaml:{message}"):
        manifests(*flags, config=CONFIG.replace(old, new))
