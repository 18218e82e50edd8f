"""The Helm chart makes what `devlet manifests` does. This needs Helm, but no cluster."""

import os
import runpy
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from dev import harness
from devlet.cli.app import app
from devlet.deploy.presets import PRESETS
from devlet.drivers import BUILT_IN

ROOT = Path(__file__).parents[2]
CHART = ROOT / "chart/devlet"
IMAGE = "example.com/devlet:1"

CONFIGS = {
    "mock": (ROOT / "examples/mock.yaml").read_text(),
    "partitions": (ROOT / "examples/partitioned-gpus.yaml").read_text(),
    "extended": """\
drivers:
  - {type: mock, name: a.io, api: dra, resources: {r: {partitions: {h: 2}}, s: }, extendedResources: {r-h: b.io/h}}
  - {type: mock, name: b.io, resources: {r: {}}, extendedResources: {r: c.io/r}}
  - {type: volumes, name: v.io, api: dra, extendedResources: {vol-1: v.io/vol-1}}
""",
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
    "allowed-limits": "drivers: [{type: volumes, api: device-plugin, allowedNamespaces: {'*': [a]}}]",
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
    "below-var": "drivers: [{type: host, name: a.example.com, resources: {r: {mounts: [{path: /var/thing}]}}}]",
    "itself": "drivers: [{type: host, name: a.io, resources: {r: {mounts: [{path: /run/dbus}, {path: /dev/shm/a}]}}}]",
    "volumes": "drivers: [{type: volumes}, {type: volumes, name: b.example.com, directory: /run/disks/, api: dra}]",
    "host-disk": "drivers: [{type: host, name: a.example.com, api: device-plugin, resources: {r: {path: /dev/sd*}}}]",
    "smarter-disk": "- {devicematch: '^sd.*$', nummaxdevices: 1}\n",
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
    "device-plugin": "drivers: [{type: mock, name: a.example.com, api: device-plugin, resources: {r: {}}}]",
    "labels": """\
x-base: &base {type: mock, name: a.example.com, api: device-plugin}
drivers:
  - {<<: *base, when: {labels: {size: big}}, resources: {r: {count: 8}}}
  - {<<: *base, resources: {r: {}}}
""",
    "one-name-twice": """\
drivers:
  - {type: mock, name: b.example.com, when: {names: ci-*}, resources: {r: {}, s: {}}}
  - {type: mock, name: b.example.com, api: dra, resources: {r: {}, t: {}}}
  - {type: mock, name: a.example.com, api: device-plugin, resources: {u: {}}}
""",
    "simple-device-plugin": (ROOT / "examples/simple-device-plugin.yaml").read_text(),
    "generic-device-plugin": "Devices: [{name: ab, groups: [{paths: [{path: /dev/a}, {Path: /b/c, type: Mount}]}]}]",
    "generic-device-plugin-names": """\
Domain: squat.ai
devices:
  - {Name: a-name-that-is-too-long-to-be-part-of-the-name-of-a-driver, groups: [{paths: [{path: /dev/a}]}]}
  - {name: 3d, groups: [{paths: [{path: /dev/b}]}]}
""",
    "smarter-device-manager": "- {devicematch: ^fuse$, nummaxdevices: 2}\n",
}

NEEDY = """\
import devlet

class Needy(devlet.Driver):
    name = "needy.example.com"
    apis = ["dra"]
    fixed_resources = ["board"]

    def discover(self):
        return []

    def manifests(self):
        return devlet.Manifests(
            mounts=[devlet.Mount("/sys/bus/pci"), devlet.Mount("/opt/sdk", "/sdk", read_only=True)],
            rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}],
            objects=[{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s", "namespace": "other"}}],
            capabilities=["SYS_ADMIN", "cap_mknod"],
            host_network=True,
            labels_node=True,
            privileged=%s,
        )
"""

JOINS = """\
import devlet

class Joins(devlet.Driver):
    def discover(self):
        return []

    def attach(self, allocation, sandbox):
        pass

    def manifests(self):
        return devlet.Manifests(mounts=[devlet.Mount("%s")], host_pid=True)
"""


@pytest.fixture(scope="module")
def helm():
    try:
        program = harness.tool("kubernetes-helm") / "helm"
    except harness.Unavailable as lack:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(lack))
    return lambda *arguments: subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture
def template(helm, tmp_path):
    def run(*arguments, name="devlet", namespace="devlet-system", **values):
        (tmp_path / "values.yaml").write_text(yaml.safe_dump({"image": IMAGE, **values}))
        return helm("template", name, CHART, "--namespace", namespace, "-f", tmp_path / "values.yaml", *arguments)

    return run


def by_name(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@pytest.fixture
def assert_same(template, tmp_path):
    def check(config, *flags, helm_flags=(), **values):
        (tmp_path / "devlet.yaml").write_text(config)
        for name, text in values.get("files", {}).items():
            (tmp_path / name).write_text(text)
        printed = CliRunner().invoke(app, ["manifests", f"--config={tmp_path}/devlet.yaml", f"--image={IMAGE}", *flags])
        rendered = template(*helm_flags, config=config, **values)
        assert (printed.exception, rendered.stderr) == (None, "")
        # A release lies in its namespace, and so cannot make it.
        assert by_name(rendered.stdout) == {k: v for k, v in by_name(printed.stdout).items() if k[0] != "Namespace"}

    return check


@pytest.mark.parametrize("name", CONFIGS)
def test_config_gives_the_same_objects(assert_same, name):
    assert_same(CONFIGS[name])


@pytest.mark.parametrize("allowed", ["{vol-1: [no]}", "{vol-1: 007}", "{010: [a]}", "{vol-1: ['a|b']}", "{vol-1: }"])
def test_allowed_namespaces_that_helm_would_misread_are_refused(template, allowed):
    assert template(config=f"drivers: [{{type: volumes, allowedNamespaces: {allowed}}}]").returncode


def test_disks_that_the_config_does_not_show_are_asked_for_alike(assert_same):
    assert_same(CONFIGS["host"], "--disks", disks=True)


def test_kubelets_folder_inside_a_drivers_mount_is_hidden_alike(assert_same):
    config = "drivers: [{type: host, name: a.io, resources: {r: {mounts: [{path: /data/models}]}}}]"
    assert_same(config, "--kubelet-dir=/data/kubelet", kubeletDir="/data/kubelet")


@pytest.mark.parametrize("path", ["/disk*", "/run/pcscd.sock", "/var/lib"])
def test_path_that_leads_to_secrets_is_refused(template, path):
    config = f"drivers: [{{type: host, name: a.io, resources: {{r: {{mounts: [{{path: {path}}}]}}}}}}]"
    assert "secrets" in template(config=config).stderr


def test_every_built_in_driver_is_compared():
    assert [name for name in BUILT_IN if f"type: {name}" not in "".join(CONFIGS.values())] == []


def test_generated_part_is_current():
    script = runpy.run_path(ROOT / "dev/scripts/generate_chart.py")
    assert script["TARGET"].read_text() == script["text"](), "run: python dev/scripts/generate_chart.py"


def test_every_pod_of_devlets_image_has_the_pull_secrets(template):
    found = by_name(template(config=CONFIGS["compute-domain"], imagePullSecrets=[{"name": "s"}]).stdout).values()
    pods = {each["kind"]: pod["spec"] for each in found if (pod := each.get("spec", each).get("template"))}
    assert {kind: pod["imagePullSecrets"] for kind, pod in pods.items()} == {
        kind: [{"name": "s"}] for kind in ("DaemonSet", "Deployment", "PodTemplate")
    }


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_gives_the_same_objects(assert_same, preset):
    assert_same(CONFIGS["mock"], f"--preset={preset}", preset=preset)


@pytest.mark.parametrize("api", ["device-plugin", "dra", "both"])
def test_api_gives_the_same_objects(assert_same, api):
    assert_same(CONFIGS["one-name-twice"], f"--api={api}", api=api)


def test_names_and_folders_give_the_same_objects(assert_same):
    flags = [
        "--name=1e3",
        "--namespace=no",
        "--preset=k0s",
        "--kubelet-dir=/k/",
        "--device-plugin-dir=/d",
        "--cdi-dir=/c",
    ]
    values = {"preset": "k0s", "kubeletDir": "/k/", "devicePluginDir": "/d", "cdiDir": "/c"}
    assert_same(CONFIGS["compute-domain"], *flags, name="1e3", namespace="no", **values)


def test_single_file_driver_gives_the_same_objects(assert_same):
    files = {"dice.py": (ROOT / "examples/dice.py").read_text()}
    assert_same("drivers: [{type: 'dice.py:Dice', name: dice.example.com}]", files=files)


@pytest.mark.parametrize("privileged", [False, True])
def test_needs_given_as_values_give_the_same_objects(assert_same, privileged):
    needs = {
        "type": "needy.py:Needy",
        "name": "needy.example.com",
        "apis": ["dra"],
        "resources": ["board"],
        "mounts": [{"hostPath": "/sys/bus/pci"}, {"hostPath": "/opt/sdk", "containerPath": "/sdk", "readOnly": True}],
        "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}],
        "objects": [{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s", "namespace": "other"}}],
        "capabilities": ["SYS_ADMIN", "cap_mknod"],
        "hostNetwork": True,
        "labelsNode": True,
        "privileged": privileged,
    }
    assert_same("drivers: [{type: 'needy.py:Needy'}]", files={"needy.py": NEEDY % privileged}, driverNeeds=[needs])


@pytest.mark.parametrize("api", ["both", "device-plugin"])
@pytest.mark.parametrize("folder", ["/dev", "/var", "/var/run", "/"])
def test_sandbox_hooks_give_the_same_objects(assert_same, folder, api):
    needs = {"type": "joins.py:Joins", "attaches": True, "hostPID": True, "mounts": [{"hostPath": folder}]}
    config = f"drivers: [{{type: 'joins.py:Joins', name: a.example.com, api: {api}}}]"
    assert_same(config, files={"joins.py": JOINS % folder}, driverNeeds=[needs])


@pytest.mark.parametrize("served", [["v1alpha3"], ["v1beta1", "v1alpha3"], ["v1beta2", "v1beta1"]])
def test_classes_are_of_the_version_that_an_older_cluster_has(assert_same, served):
    capabilities = [f"--api-versions=resource.k8s.io/{version}/DeviceClass" for version in served]
    assert_same(CONFIGS["mock"], f"--resource-api={served[0]}", helm_flags=capabilities)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "--set-file config=devlet.yaml"),
        ({"config": CONFIGS["mock"], "image": ""}, "--set image="),
        ({"config": {"drivers": []}}, "string"),
        ({"config": "drivers: ["}, "the config cannot be used"),
        ({"config": CONFIGS["mock"], "preset": "k4s"}, "k3s"),
        ({"config": "drivers: [{type: 'dice.py:Dice'}]"}, r"--set-file 'files.dice\.py=dice.py'"),
        ({"config": "drivers: [{type: 'dice:Dice'}]"}, "give it as 'name' in the config"),
        ({"config": "drivers: [{type: mock, name: a.b, resources: {0403: {}}}]"}, "as 259; put that name in quotes"),
        ({"config": "drivers: [{type: compute-domain, name: domains}]"}, "cannot be the API group"),
        ({"config": CONFIGS["smarter-device-manager"], "api": "dra"}, "devlet convert"),
        ({"config": CONFIGS["extended"].replace("b.io/h", "b.io/r")}, "through the Device Plugin API"),
        ({"config": CONFIGS["extended"].replace("c.io/r", "v.io/vol-1")}, "pair each class with one name"),
        ({"config": CONFIGS["extended"].replace("r-h:", "h:")}, "names h, which is no resource of a.io"),
        ({"config": CONFIGS["extended"], "api": "device-plugin"}, "extendedResources needs DRA"),
    ],
)
def test_chart_refuses_what_it_would_get_wrong(template, values, message):
    rendered = template(**values)
    assert rendered.returncode != 0
    assert message in rendered.stderr


@pytest.mark.parametrize("values", [[], [f"--set=image={IMAGE}", f"--set-file=config={ROOT}/examples/mock.yaml"]])
def test_chart_passes_lint(helm, values):
    linted = helm("lint", "--strict", CHART, *values)
    assert linted.returncode == 0, linted.stdout


def test_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version
