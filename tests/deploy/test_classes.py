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
    ("old", "new", "flags", "line", "named"),
    [
        ("api: dra", "api: both", [], 2, ["a.io/gpu", "DRA", "Device Plugin"]),
        ("", "", ["--api=both"], 2, ["a.io/gpu", "DRA", "Device Plugin"]),
        ("a.io/gpu", "b.io/gpu", [], 2, ["b.io/gpu", "Device Plugin"]),
        ("a.io/gpu", "v.io/any", [], 2, ["v.io/any", "Device Plugin"]),
        ("", "", ["--api=device-plugin"], 2, ["extendedResources", "DRA"]),
        ("", "", ["--resource-api=v1alpha3"], 2, ["extendedResources", "1.34", "v1alpha3"]),
        ("gpu: a.io", "tpu: a.io", [], 2, ["'tpu'", "gpu, nic"]),
        ("b.io/vol-1", "a.io/gpu", [], 8, ["a.io/gpu", "class"]),
        ("a.io/gpu", "gpu", [], 6, ["'gpu'"]),
        ("a.io/gpu", "kubernetes.io/gpu", [], 6, ["kubernetes.io"]),
    ],
)
def test_name_that_would_not_work_is_refused(manifests, old, new, flags, line, named):
    with pytest.raises(ConfigError, match=rf"config\.yaml:{line}: ") as refused:
        manifests(*flags, config=CONFIG.replace(old, new))
    assert [word for word in named if word not in str(refused.value)] == []
