"""The Helm chart installs what `devlet manifests` prints, or refuses its values. This needs Helm, but no cluster."""

import hashlib
import os
import re
import shlex
import subprocess
import textwrap
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from dev import harness
from devlet.cli.app import app
from devlet.drivers import BUILT_IN

ROOT = Path(__file__).parents[2]
CHART = ROOT / "chart/devlet"
IMAGE = "example.com/devlet:1"

CONFIGS = {
    "mock": (ROOT / "examples/mock.yaml").read_text(),
    "allowed-namespaces": """\
drivers:
  - type: mock
    name: a.io
    domain: b.io
    resources: {r: {partitions: {h: 2}}, Big_1.x: , s: }
    extendedResources: {s: c.io/s}
    allowedNamespaces: {"r*": [home, "ci-[!0-4]?"], Big_1.x: "no", "[r-s]": []}
  - {type: mock, name: c.io, domain: b.io, api: device-plugin, resources: {t: }}
  - {type: mock, name: d.io, resources: {u: }}
  - {type: volumes, when: {names: big-*}, allowed_namespaces: {vol-*: [a]}, extendedResources: {vol-1: v.io/one}}
  - {type: volumes}
""",
    "host": """\
drivers:
  - type: host
    name: home.example.com
    domain: devices.example.com
    resources:
      zigbee: {usb: {vendor: 0403, product: 6001}}  # {{ .Release.Name }} stays as it is
      Serial_Port: {path: [/dev/ttyUSB*, /run/ports/*/tty]}
      "0403": {path: /dev/fuse}
      gpu.big:
        - group: [/dev/dri/card*, {path: /srv/nodes/kfd, shared: true}]
          mounts: [{path: /opt/vendor/lib}, {path: /opt/vendor/bin/tool}, {path: /data}]
        - pci: {vendor: 10ee}


""",
    "network": """\
drivers:
  - type: network
    name: net.example.com
    networks: {Storage: {config: {cniVersion: 1.0.0, name: storage, type: macvlan}}}
    interfaces: {fast: {names: [ens2f*]}}
  - {type: network, name: inline.example.com, inline: {}}
  - {type: mock, name: a.example.com, resources: {r: {}}}
""",
    "compute-domain": """\
drivers:
  - {type: compute-domain, name: domain.example.com, when: {names: gpu-*}, fabric: nvidia-imex}
  - {type: compute-domain, name: domain.example.com}
  - {type: compute-domain, name: a-name-that-is-too-long-for-an.account-of-its-own.example.com}
  - {type: mock, name: a.example.com, resources: {r: {}}}
""",
    "smarter-device-manager": "- {devicematch: ^fuse$, nummaxdevices: 2}\n",
}

# Text that Helm might evaluate, trim, split at or take for a placeholder. `image: ""` marks a container for the chart.
AWKWARD = '{{ fail "evaluated" }} $IMAGE <no value> é😀\n---\nimage: ""\n\n'
AWKWARD_DRIVER = f"""\
import devlet

class Awkward(devlet.Driver):
    name = "awkward.example.com"

    def discover(self):
        return []

    def manifests(self):
        text = {AWKWARD!r}
        plain = text.replace("<no value>", "")
        secrets = [
            dict(apiVersion="v1", kind="Secret", metadata=dict(name=name), stringData=dict(text=text))
            for name, text in dict(a=text, b=plain, c="\\x85" + text, d="\\x85" + plain).items()
        ]
        containers = [dict(name="ours", args=[text, "0403"]), dict(name="theirs", image="other")]
        pod = dict(containers=containers, imagePullSecrets=[dict(name="theirs")], activeDeadlineSeconds=10_000_000)
        template = dict(apiVersion="v1", kind="PodTemplate", metadata=dict(name="t"), template=dict(spec=pod))
        return devlet.Manifests(objects=[*secrets, template])
"""


@pytest.fixture(scope="module")
def helm():
    try:
        program = harness.tool("kubernetes-helm") / "helm"
    except harness.Unavailable as lack:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(lack))
    return lambda *arguments: subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def manifests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "awkward.py").write_text(AWKWARD_DRIVER)

    def run(*flags, config=CONFIGS["mock"]):
        (tmp_path / "devlet.yaml").write_text(config)
        result = CliRunner().invoke(app, ["manifests", "--config=devlet.yaml", *flags], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture
def template(helm, tmp_path):
    """Renders the chart with the text of a generated values file, and with `values` in a second file."""

    def run(written, *arguments, name="devlet", namespace="devlet-system", **values):
        (tmp_path / "written.yaml").write_text(written)
        (tmp_path / "own.yaml").write_text(yaml.safe_dump({"image": IMAGE, **values}))
        files = ["-f", tmp_path / "written.yaml", "-f", tmp_path / "own.yaml"]
        return helm("template", name, CHART, "--namespace", namespace, *files, *arguments)

    return run


def by_name(text):
    # A release is stored in its namespace, and so cannot create it.
    objects = [each for each in yaml.safe_load_all(text) if each and each["kind"] != "Namespace"]
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def objects_of(rendered):
    assert (rendered.returncode, rendered.stderr) == (0, "")
    return by_name(rendered.stdout)


def agent_of(rendered):
    return objects_of(rendered)["DaemonSet", "devlet"]["spec"]["template"]


def advised_flags(rendered):
    """The options of the command that the chart's refusal gives."""
    assert (rendered.returncode, rendered.stdout) == (1, "")
    return shlex.split(re.search(r"^  devlet manifests (.*) > ", rendered.stderr, re.MULTILINE)[1])


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_config_gives_the_same_objects(manifests, template, config):
    rendered = template(manifests("--helm-values", config=config))
    assert objects_of(rendered) == by_name(manifests(f"--image={IMAGE}", config=config))


def test_options_give_the_same_objects(manifests, template):
    flags = ["--name=1.5", "--namespace=no", "--preset=openshift", "--kubelet-dir=/k/", "--api=dra", "--disks"]
    flags.append("--cluster-view")
    rendered = template(manifests("--helm-values", *flags), name="1.5", namespace="no")
    assert objects_of(rendered) == by_name(manifests(f"--image={IMAGE}", *flags))


def test_text_stays_text(manifests, template):
    config = f"drivers: [{{type: 'awkward.py:Awkward'}}]\nx-note: |+\n{textwrap.indent(AWKWARD, '  ')}"
    found = objects_of(template(manifests("--helm-values", config=config)))
    assert found == by_name(manifests(f"--image={IMAGE}", config=config))
    assert found["ConfigMap", "devlet"]["data"]["devlet.yaml"] == config
    assert found["Secret", "a"]["stringData"] == {"text": AWKWARD}


def test_built_in_driver_named_by_its_module_keeps_its_privileges(manifests, template):
    def agent(type):
        config = f"drivers: [{{type: '{type}', name: a.example.com, inline: {{}}}}]"
        return agent_of(template(manifests("--helm-values", config=config)))

    by_module = agent("devlet.drivers.network:Networks")
    assert by_module == agent("network")
    assert by_module["spec"]["containers"][0]["securityContext"]["privileged"]


def test_chart_names_no_driver():
    text = "".join(path.read_text() for path in CHART.rglob("*.*") if path.name != "NOTES.txt")
    text = text.replace("--cdi-dir", "")  # This option is every driver's, and has nothing to do with `type: cdi`.
    assert [name for name in BUILT_IN if re.search(rf"\b{name}\b", text)] == []


def test_image_can_come_from_the_command(helm, manifests, tmp_path):
    (tmp_path / "values.yaml").write_text(manifests("--helm-values", "--image=other:2"))
    rendered = helm("template", "devlet", CHART, "--namespace=devlet-system", "-f", tmp_path / "values.yaml")
    assert agent_of(rendered)["spec"]["containers"][0]["image"] == "other:2"


def test_every_pod_of_devlets_image_has_the_pull_secrets(manifests, template):
    config = CONFIGS["compute-domain"] + "  - {type: 'awkward.py:Awkward'}\n"
    found = objects_of(template(manifests("--helm-values", config=config), imagePullSecrets=[{"name": "s"}]))
    pods = {key: pod["spec"] for key, each in found.items() if (pod := each.get("spec", each).get("template"))}
    assert pods.pop(("PodTemplate", "t"))["imagePullSecrets"] == [{"name": "theirs"}, {"name": "s"}]
    assert {kind for kind, _ in pods} == {"DaemonSet", "Deployment", "PodTemplate"}
    assert all(pod["imagePullSecrets"] == [{"name": "s"}] for pod in pods.values())


def test_pod_settings_change_the_agents_pods_and_nothing_else(manifests, template):
    written = manifests("--helm-values", config=CONFIGS["compute-domain"])
    spec = {"tolerations": [], "affinity": {"nodeAffinity": {}}, "priorityClassName": "high"}
    expected = objects_of(template(written))
    pod = expected["DaemonSet", "devlet"]["spec"]["template"]
    pod["spec"] |= {**spec, "nodeSelector": {"kubernetes.io/os": "linux", "a": "b"}}
    pod["spec"]["containers"][0]["resources"]["limits"] = {"memory": "1Gi"}
    pod["metadata"] = {"labels": {**pod["metadata"]["labels"], "team": "1"}, "annotations": {"note": "{{ a }}"}}

    own = {"nodeSelector": {"a": "b"}, "resources": {"limits": {"memory": "1Gi"}}}
    rendered = template(written, **spec, **own, podLabels={"team": "1"}, podAnnotations={"note": "{{ a }}"})

    assert objects_of(rendered) == expected


def test_files_in_the_pod_template_stay_whole_beside_pod_annotations(manifests, template):
    config = f"drivers: [{{type: 'awkward.py:Awkward'}}]\nx-note: |+\n{textwrap.indent(AWKWARD, '  ')}"
    written = manifests("--helm-values", "--rolling-config", config=config)
    found = agent_of(template(written, podAnnotations={"note": "mine"}))["metadata"]["annotations"]
    assert set(found.values()) == {config, AWKWARD_DRIVER, "mine"}
    assert "--rolling-config" in advised_flags(template(written, name="other"))


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": ""}, "--set image="),
        ({"podLabels": {"app.kubernetes.io/name": "other"}}, "app.kubernetes.io/name"),
        ({"nodeSelektor": {}}, "nodeSelektor"),
    ],
)
def test_bad_pod_setting_is_refused(manifests, template, values, named):
    rendered = template(manifests("--helm-values"), **values)
    assert rendered.returncode == 1
    assert named in rendered.stderr


@pytest.mark.parametrize(
    "written",
    [
        "",
        "generated: text",
        "generated: {text: 'objects: []'}",
        "config: 'drivers: [{type: netwrok}]'",
        "config: {a: b}",
    ],
)
def test_values_that_devlet_did_not_write_are_refused(template, written):
    assert "--helm-values" in advised_flags(template(written))


@pytest.mark.parametrize(("old", "new"), [("count: ", "count: 1"), ("    name: devlet\n", "    name: other\n")])
def test_edited_values_are_refused(manifests, template, old, new):
    written = manifests("--helm-values")
    assert old in written
    assert "--helm-values" in advised_flags(template(written.replace(old, new)))


def test_values_of_another_version_are_refused(manifests, template):
    text = yaml.safe_load(manifests("--helm-values"))["generated"]["text"]
    text = re.sub("^version: .*", "version: 0.0.1", text)
    rendered = template("", generated={"text": text, "checksum": hashlib.sha256(text.encode()).hexdigest()})
    assert "--helm-values" in advised_flags(rendered)
    assert "devlet 0.0.1" in rendered.stderr


@pytest.mark.parametrize(
    ("arguments", "values", "named"),
    [
        ([], {"name": "other"}, "release name devlet"),
        ([], {"namespace": "other"}, "namespace devlet-system"),
        (["--api-versions=resource.k8s.io/v1beta1/DeviceClass"], {}, "resource.k8s.io/v1."),
        ([], {"api": "dra", "preset": "k0s", "disks": True}, "value preset"),
        ([], {"kubeletDir": "/k/", "devicePluginDir": "/d", "cdiDir": "/c", "config": CONFIGS["mock"]}, "value cdiDir"),
    ],
)
def test_values_for_another_installation_are_refused_with_a_command_that_corrects_them(
    manifests, template, arguments, values, named
):
    refused = template(manifests("--helm-values", "--preset=talos"), *arguments, **values)
    flags = advised_flags(refused)
    assert named in refused.stderr
    assert flags[flags.index("--preset") + 1] == values.get("preset", "talos")

    flags.remove("--helm-values")
    corrected = template(manifests("--helm-values", *flags), *arguments, **values)
    assert objects_of(corrected) == by_name(manifests(f"--image={IMAGE}", *flags))


@pytest.mark.parametrize(
    "values", [{"config": CONFIGS["host"]}, {"files": {"a.py": "pass"}}, {"driverNeeds": [{"type": "a.py:A"}]}]
)
def test_value_that_would_have_no_effect_is_refused(manifests, template, values):
    refused = template(manifests("--helm-values"), **values)
    assert "--helm-values" in advised_flags(refused)
    assert f"value {next(iter(values))}" in refused.stderr


def test_chart_passes_lint(helm, manifests, tmp_path):
    (tmp_path / "values.yaml").write_text(manifests("--helm-values", f"--image={IMAGE}", "--name=test-release"))
    for values in ([], ["-f", tmp_path / "values.yaml", "--namespace=devlet-system"]):
        linted = helm("lint", "--strict", CHART, *values)
        assert linted.returncode == 0, linted.stdout


def test_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version
