import pytest

from devlet.model.errors import ConfigError

OWN = {"/var/lib/kubelet", "/var/run/cdi", "/proc", "/var/log/pods"}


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
        ("drivers: [{type: mock, name: a.io, resources: {r: {}}}]", {"/dev"}),
        (host("{path: /dev/serial/by-id/*}"), {"/dev", "/sys"}),
        (host("{group: [/srv/*/tty, {path: /run/a/b}]}"), {"/dev", "/sys", "/srv", "/run/a"}),
        (host("{mounts: [{path: /opt/sdk/lib}, {path: /data}]}"), {"/dev", "/sys", "/opt/sdk", "/data"}),
        ("drivers: [{type: volumes}]", {"/dev", "/sys", "/run/udev"}),
        ("drivers: [{type: volumes, directory: /srv/disks}]", {"/dev", "/sys", "/run/udev", "/srv/disks"}),
    ],
)
def test_built_in_driver_sees_what_its_config_names_and_cannot_write_there(manifests, config, seen):
    mounts = manifests(config=config).mounts
    assert mounts.keys() == OWN | seen
    assert {path for path, mount in mounts.items() if not mount["readOnly"]} == {"/var/lib/kubelet", "/var/run/cdi"}
    assert all(mount["mountPath"] == f"/host{path}" for path, mount in mounts.items())
    following = {path for path, mount in mounts.items() if mount.get("mountPropagation") == "HostToContainer"}
    assert following == {"/var/lib/kubelet"} | seen & {"/dev", "/sys"}


def test_writable_folder_is_mounted_after_the_read_only_one_around_it(manifests, driver):
    asks = "[Mount('/sys/bus/pci/'), Mount('/sys', read_only=True), Mount('/sys/bus/pci', read_only=True)]"
    mounts = manifests(driver(f"Manifests(mounts={asks})")).mounts
    found = [(path, mount["readOnly"]) for path, mount in mounts.items() if path not in OWN]
    assert found == [("/sys", True), ("/sys/bus/pci", False)]


def test_cdi_folder_is_not_mounted_through_the_hosts_link(manifests, driver):
    printed = manifests(driver("Manifests(mounts=[Mount('/', read_only=True)])"))
    assert [mount["mountPath"] for mount in printed.mounts.values()] == [
        "/host",
        "/host/run/cdi",
        "/host/var/lib/kubelet",
    ]
    assert printed.env["DEVLET_CDI_DIR"] == "/run/cdi"


def test_two_folders_for_one_place_are_refused(manifests, driver):
    with pytest.raises(ConfigError, match="/a and /b would both be mounted at /sdk"):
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
