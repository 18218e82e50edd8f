import os
import re
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st

from devlet.cli.app import app
from devlet.deploy.output import as_yaml
from devlet.kube.rights import rights_for
from devlet.model.errors import ConfigError
from devlet.model.names import is_dns_subdomain


def test_policies_come_before_rights_and_the_agent_last(manifests, mock):
    assert [each["kind"] for each in manifests(config=mock).objects] == [
        "Namespace",
        *["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"] * 3,
        *[
            "ServiceAccount",
            "ClusterRole",
            "ClusterRoleBinding",
            "ResourceQuota",
            "ConfigMap",
            "DeviceClass",
            "DaemonSet",
        ],
    ]


def test_device_plugin_alone_has_no_token_rights_classes_or_cdi_folder(manifests, mock):
    printed = manifests("--api=device-plugin", config=mock)
    assert [each["kind"] for each in printed.objects] == [
        "Namespace",
        "ServiceAccount",
        "ResourceQuota",
        "ConfigMap",
        "DaemonSet",
    ]
    assert printed.pod["automountServiceAccountToken"] is False
    assert printed.env["DEVLET_API"] == "device-plugin"
    assert "/var/run/cdi" not in printed.mounts


@pytest.mark.parametrize(("api", "apis"), [("dra", ["dra"]), ("both", ["dra", "device-plugin"])])
def test_role_has_the_agents_rights_and_no_others(manifests, mock, api, apis):
    printed = manifests(f"--api={api}", config=mock)
    assert printed.rights == {(verb, right.resource) for right in rights_for(apis) for verb in right.verbs}
    assert len(printed.all("ValidatingAdmissionPolicy")) == 1 + len(apis)


def test_role_may_write_claim_status_as_its_own_dra_drivers_only(manifests):
    config = "drivers: [{type: volumes, name: b.io}, {type: volumes, name: c.io, api: device-plugin}, {type: volumes}]"
    assert [rule for rule in manifests(config=config).one("ClusterRole")["rules"] if "resourceNames" in rule] == [
        {
            "apiGroups": ["resource.k8s.io"],
            "resources": ["resourceclaims/driver"],
            "resourceNames": ["b.io", "volumes.brightbox.com"],
            "verbs": ["associated-node:patch"],
        }
    ]


def test_choosing_nodes_by_label_needs_only_to_read_nodes(manifests, mock):
    printed = manifests("--api=device-plugin", config=mock.replace("type:", "when: {labels: {a: b}}, type:"))
    assert printed.rights == {("get", "nodes"), ("list", "nodes"), ("watch", "nodes")}
    assert printed.pod["automountServiceAccountToken"] is True


def test_one_name_in_two_namespaces_shares_no_object(manifests, mock):
    def names(namespace):
        objects = manifests(f"--namespace={namespace}", config=mock.replace("gpu.", f"{namespace}.")).objects
        return {(each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]) for each in objects}

    assert names("a") & names("b") == set()


@pytest.mark.parametrize("namespace", ["default", "kube-system"])
def test_clusters_own_namespace_is_not_printed(manifests, mock, namespace):
    assert manifests(f"--namespace={namespace}", config=mock).all("Namespace") == []


def test_edit_of_the_config_leaves_the_daemonset_as_it_is(manifests, mock):
    before, after = manifests(config=mock), manifests(config=mock.replace("gpu: {", "tpu: {}, gpu: {"))
    assert before.one("DaemonSet") == after.one("DaemonSet")
    assert not any("subPath" in mount for mount in after.container["volumeMounts"])


def test_every_resource_has_a_class_of_its_own_with_a_valid_name(manifests):
    config = "drivers: [{type: mock, name: a.io, resources: {gpu: {}, big.gpu: {}, GPU_1: {}, x..y: {}}}]"
    classes = {
        each["spec"]["selectors"][0]["cel"]["expression"].split('"')[-2]: each["metadata"]["name"]
        for each in manifests(config=config).all("DeviceClass")
    }
    assert classes.keys() == {"gpu", "big.gpu", "GPU_1", "x..y"}
    assert (classes["gpu"], classes["big.gpu"]) == ("gpu.a.io", "big.gpu.a.io")
    assert classes["GPU_1"].startswith("gpu-1-")
    assert all(map(is_dns_subdomain, classes.values()))


def test_driver_whose_resources_come_and_go_has_one_class(manifests):
    found = manifests(config="drivers: [{type: volumes, name: v.io}]").one("DeviceClass")
    assert found["metadata"]["name"] == "v.io"
    assert found["spec"]["selectors"] == [{"cel": {"expression": 'device.driver == "v.io"'}}]


def test_two_classes_of_one_name_are_refused(manifests):
    config = "drivers: [{type: mock, name: a.io, resources: {v: {}}}, {type: volumes, name: v.a.io}]"
    with pytest.raises(ConfigError, match=r"config\.yaml:1: .*DeviceClass.* v\.a\.io"):
        manifests(config=config)


def test_drivers_rules_join_the_role_and_bring_a_token(manifests, driver):
    asks = "Manifests(rules=[{'apiGroups': ('',), 'resources': ['pods'], 'verbs': ['get']}] * 2)"
    printed = manifests(driver(asks), "--api=device-plugin")
    assert printed.one("ClusterRole")["rules"] == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    assert printed.pod["automountServiceAccountToken"] is True


@pytest.mark.parametrize(
    ("asks", "is_noted"),
    [
        ("Manifests(rules=[{'verbs': ['get']}])", True),
        ("Manifests(privileged=True)", True),
        ("Manifests(mounts=[], privileged=True)", False),
        ("Manifests(disks=True)", False),
        ("super().manifests()", False),
    ],
)
def test_driver_that_loses_dev_and_sys_without_saying_so_gets_a_note(manifests, driver, asks, is_noted):
    assert bool(re.search(r"cards\.py:13: .*/dev.*mounts=\[\]", manifests(driver(asks)).notes)) == is_noted


def test_no_built_in_driver_gets_that_note(manifests):
    assert manifests(config="drivers: [{type: compute-domain, name: a.io}, {type: volumes}]").notes.count("mounts") == 0


@pytest.mark.parametrize(
    ("flags", "has_namespace", "is_guarded"),
    [
        ([], True, False),
        (["--name=second"], True, True),
        (["--name=second", "--no-namespace"], False, False),
        (["--name=second", "--namespace=kube-system"], False, False),
    ],
)
def test_second_installation_guards_the_namespace_that_it_shares(manifests, mock, flags, has_namespace, is_guarded):
    printed = manifests("--api=device-plugin", *flags, config=mock)
    assert bool(printed.all("Namespace")) == has_namespace
    assert bool(printed.all("ValidatingAdmissionPolicy")) == is_guarded


def test_drivers_program_gets_the_namespace_image_and_config(manifests, driver):
    containers = [{"name": "ours", "args": ["run", "--program=controller"]}, {"name": "theirs", "image": "other"}]
    spec = {"template": {"spec": {"containers": containers}}}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "c"}, "spec": spec}
    printed = manifests(driver(f"Manifests(objects=[{deployment}] * 2)"))

    found = printed.one("Deployment")
    pod = found["spec"]["template"]["spec"]
    ours, theirs = pod["containers"]
    assert found["metadata"]["namespace"] == "devlet-system"
    assert (ours["image"], theirs) == ("example.com/devlet:1", containers[1])
    assert {"name": "DEVLET_CONFIG", "value": printed.env["DEVLET_CONFIG"]} in ours["env"]
    assert pod["volumes"] == [{"name": "config", "configMap": {"name": "devlet"}}]
    assert ours["volumeMounts"] == printed.container["volumeMounts"][:1]


def test_drivers_own_class_replaces_devlets(manifests, driver):
    own = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "cards.example.com"}}
    assert manifests(driver(f"Manifests(objects=[{own}])")).all("DeviceClass") == [own]


@pytest.mark.parametrize(
    ("asks", "message"),
    [
        ("self.host.name", "Cards.manifests .*self.settings"),
        ("None", "None.*devlet.Manifests"),
        ("Manifests(mounts=['/dev'])", "'/dev'.*devlet.Mount"),
        ("Manifests(mounts=[Mount('dev')])", "'dev'.*absolute"),
        ("Manifests(capabilities='MKNOD')", "capabilities"),
        ("Manifests(rules=[{'verbs': {'get', 'list'}}])", "'get'.*JSON"),
        ("Manifests(objects=[{'kind': 'Pod'}])", "'Pod'.*apiVersion"),
    ],
)
def test_mistake_in_a_drivers_manifests_is_shown_at_its_line(manifests, driver, asks, message):
    with pytest.raises(ConfigError, match=rf"cards\.py:13: .*{message}"):
        manifests(driver(asks))


def test_what_a_driver_prints_stays_out_of_the_objects(manifests, driver):
    printed = manifests(driver("print('asked') or Manifests(mounts=[])", head="print('loaded')"))
    assert printed.notes == "loaded\nasked\n"
    assert printed.text.startswith("apiVersion:")


@pytest.mark.parametrize(
    "flags",
    [
        "--name=Big",
        "--namespace=a.b",
        "--preset=k4s",
        "--resource-api=v2",
        "--kubelet-dir=k",
        "--samples --helm-values",
    ],
)
def test_bad_option_is_a_usage_error(flags):
    result = CliRunner().invoke(app, ["manifests", "--image=i", *flags.split()])
    assert (result.exit_code, result.stdout) == (2, "")


@pytest.mark.parametrize("image", ["", "two words", "--name"])
def test_agent_needs_an_image(manifests, mock, image):
    with pytest.raises(ConfigError, match="--image example"):
        manifests(config=mock, image=image)


@pytest.mark.parametrize("flags", [[], ["--helm-values"]])
def test_mistyped_type_is_refused(manifests, flags):
    with pytest.raises(ConfigError, match=r"config\.yaml:1: .*'netwrok'"):
        manifests(*flags, config="drivers: [{type: netwrok, name: a.io}]")


def test_output_is_the_same_bytes_from_any_folder_seed_and_locale(tmp_path, driver):
    config = "# é\ndrivers: [{type: 'cards.py:Cards'}, {type: host, name: a.io, resources: {a: {path: /x/y}}}]"
    (tmp_path / "c.yaml").write_bytes(config.encode())
    driver("Manifests(capabilities={'A', 'B', 'C'})", body="fixed_resources = {'a', 'b', 'c', 'd'}")

    def run(folder, file, **env):
        argv = [sys.executable, "-m", "devlet", "manifests", "--image=i", f"--config={file}"]
        return subprocess.check_output(argv, cwd=folder, env={**os.environ, **env})

    first = run(tmp_path, "c.yaml", PYTHONHASHSEED="1")
    assert first == run("/", tmp_path / "c.yaml", PYTHONHASHSEED="2", PYTHONIOENCODING="ascii")


@given(st.text(st.sampled_from(" \n\t\r-#:'\"\\{|a0\x85\u2028\ufeffé😀")))
@example("a\n---\nkind: Pod\n")
def test_text_stays_text(text):
    assert list(yaml.safe_load_all(as_yaml([{"data": text}, {}]))) == [{"data": text}, {}]


@pytest.mark.parametrize("word", ["y", "N", "1e3", "0o7", "089", "no", "0403"])
def test_word_that_kubectl_would_not_read_as_text_is_quoted(word):
    assert as_yaml([{"name": word}]) != f"name: {word}\n"


def test_quota_covers_every_priority_class_in_use_and_limits_nothing(manifests):
    printed = manifests(config="drivers: [{type: compute-domain, name: a.io}]")
    templates = [printed.one("PodTemplate"), printed.one("Deployment")["spec"], printed.one("DaemonSet")["spec"]]
    quota = printed.one("ResourceQuota")["spec"]
    [scope] = quota.pop("scopeSelector")["matchExpressions"]
    assert set(scope["values"]) == {each["template"]["spec"]["priorityClassName"] for each in templates}
    assert quota == {}
