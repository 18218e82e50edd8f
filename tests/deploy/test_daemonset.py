import pytest

from devlet.model.errors import ConfigError

KUBELET = "/var/lib/kubelet"
SERVED_IN = {f"{KUBELET}/{name}" for name in ("device-plugins", "plugins_registry", "plugins/_devlet")} | {
    "/var/run/cdi"
}
READ = {f"{KUBELET}/pod-resources", "/var/log/containers"}


def driver_folders(mounts):
    return {path for path in mounts if path.startswith(f"{KUBELET}/plugins/")} - SERVED_IN


def host(rule):
    return f"drivers: [{{type: host, name: a.io, resources: {{r: {rule}}}}}]"


def test_agent_has_no_privilege_unless_a_driver_asks(manifests):
    printed = manifests(config=host("{path: /dev/fuse}"))
    security = printed.container["securityContext"]
    assert security["capabilities"] == {"drop": ["ALL"]}
    assert (security["allowPrivilegeEscalation"], security["readOnlyRootFilesystem"]) == (False, True)
    assert not {"privileged", "hostNetwork", "hostPID"} & {*security, *printed.pod}


def test_driver_gets_the_capabilities_that_it_asks_for(manifests, driver):
    printed = manifests(driver("Manifests(capabilities=['cap_mknod', 'MKNOD', 'CHOWN'])"))
    assert printed.container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["CHOWN", "MKNOD"]}


def test_privileged_agent_has_nothing_that_the_api_server_refuses_with_that(manifests, driver):
    security = manifests(driver("Manifests(privileged=True)")).container["securityContext"]
    assert security["privileged"] is True
    assert "allowPrivilegeEscalation" not in security


def test_update_surges_unless_the_two_pods_would_share_a_port(manifests, mock, driver):
    apart, shared = manifests(config=mock), manifests(driver("Manifests(host_network=True)"))
    assert apart.one("DaemonSet")["spec"]["updateStrategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    assert shared.one("DaemonSet")["spec"]["updateStrategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    port = shared.container["ports"][0]["containerPort"]
    assert (apart.container["args"], shared.container["args"]) == (
        ["run", "--listen=:8080"],
        ["run", f"--listen=:{port}"],
    )
    assert 20000 <= port < 30000


@pytest.mark.parametrize(
    ("config", "seen"),
    [
        ("drivers: [{type: mock, name: a.io, resources: {r: {}}}]", {"/dev", "/sys/fs/cgroup"}),
        (host("{mounts: [{path: /var/lib/sdk}, {path: /run/dbus}]}"), {"/dev", "/sys", "/var/lib/sdk", "/run/dbus"}),
        (host("{path: /dev/serial/by-id/*}"), {"/dev", "/sys"}),
        (host("{group: [/srv/*/tty, {path: /run/a/b}]}"), {"/dev", "/sys", "/srv", "/run/a"}),
        (host("{mounts: [{path: /opt/sdk/lib}, {path: /data}]}"), {"/dev", "/sys", "/opt/sdk", "/data"}),
        ("drivers: [{type: volumes}]", {"/dev", "/sys", "/run/udev"}),
        ("drivers: [{type: volumes, directory: /srv/disks}]", {"/dev", "/sys", "/run/udev", "/srv/disks"}),
    ],
)
def test_built_in_driver_sees_what_its_config_names_and_cannot_write_there(manifests, config, seen):
    mounts = manifests(config=config).mounts
    [own] = driver_folders(mounts)
    assert mounts.keys() == SERVED_IN | READ | {own} | seen
    assert {path for path, mount in mounts.items() if not mount["readOnly"]} == SERVED_IN | {own}
    assert all(mount["mountPath"] == f"/host{path}" for path, mount in mounts.items())
    following = {path for path, mount in mounts.items() if mount.get("mountPropagation") == "HostToContainer"}
    assert following == {path for path in mounts if path.startswith((KUBELET, "/dev", "/sys"))}


@pytest.mark.parametrize("path", ["/disk*", "/var/lib/*/x", "/run/pcscd.sock", "/var/lib", "/proc/*/root"])
def test_path_that_could_only_be_seen_with_pods_secrets_is_refused(manifests, path):
    with pytest.raises(ConfigError, match=r"config\.yaml.*secrets"):
        manifests(config=host(f"{{mounts: [{{path: '{path}'}}]}}"))


def test_kubelets_folder_and_shared_memory_are_hidden_inside_a_drivers_mount(manifests):
    printed = manifests("--kubelet-dir=/data/kubelet", config=host("{mounts: [{path: /data/models}]}"))
    empty = {volume["name"] for volume in printed.pod["volumes"] if "emptyDir" in volume}
    order = [(mount["mountPath"], mount["name"] in empty) for mount in printed.container["volumeMounts"]]
    assert [path for path, is_empty in order if is_empty] == ["/tmp", "/host/data/kubelet", "/host/dev/shm"]
    expected = [("/host/data", False), ("/host/data/kubelet", True), ("/host/data/kubelet/pod-resources", False)]
    assert [each for each in order if each in expected] == expected


def test_writable_folder_is_mounted_after_the_read_only_one_around_it(manifests, driver):
    asks = "[Mount('/sys/bus/pci/'), Mount('/sys', read_only=True), Mount('/sys/bus/pci', read_only=True)]"
    mounts = manifests(driver(f"Manifests(mounts={asks})")).mounts
    found = [(path, mount["readOnly"]) for path, mount in mounts.items() if path.startswith("/sys")]
    assert found == [("/sys", True), ("/sys/bus/pci", False)]


def test_cdi_folder_is_not_mounted_through_the_hosts_link(manifests, driver):
    printed = manifests(driver("Manifests(mounts=[Mount('/', read_only=True)])"))
    inside = [mount["mountPath"] for mount in printed.mounts.values()]
    assert [path for path in inside if KUBELET not in path] == ["/host", "/host/run/cdi"]
    assert printed.env["DEVLET_CDI_DIR"] == "/run/cdi"


def test_two_folders_for_one_place_are_refused(manifests, driver):
    with pytest.raises(ConfigError, match=r"/a .*/b .*/sdk"):
        manifests(driver("Manifests(mounts=[Mount('/a', '/sdk'), Mount('/b', '/sdk')])"))


@pytest.mark.parametrize(("asked", "run"), [("/dev", "/var/run"), ("/var", "/run")])
def test_sandbox_hooks_bring_the_runtimes_folders_and_the_right_to_read_pods(manifests, driver, asked, run):
    joins = driver(f"Manifests(mounts=[Mount({asked!r})])", body="def detach(self, allocation, sandbox): pass")

    printed, without_dra = manifests(joins), manifests(joins, "--api=device-plugin")

    nri, netns = printed.mounts[f"{run}/nri"], printed.mounts[f"{run}/netns"]
    assert (nri["readOnly"], netns["readOnly"], netns["mountPropagation"]) == (True, True, "HostToContainer")
    assert ("get", "pods") in printed.rights
    assert "hostPID" not in printed.pod
    assert (without_dra.rights, [path for path in without_dra.mounts if path.startswith(run)]) == (set(), [])
