"""Only an installation that can offer a disk gets the second container, and the right to read attachments."""

import pytest

ATTACHMENTS = {("list", "volumeattachments"), ("watch", "volumeattachments"), ("get", "persistentvolumes")}


def host(path):
    return f"drivers: [{{type: host, name: a.example.com, api: device-plugin, resources: {{r: {{path: '{path}'}}}}}}]"


def can_check_disks(printed):
    parts = {"initContainers" in printed.pod, printed.rights >= ATTACHMENTS, "/run/udev" in printed.mounts}
    assert len(parts) == 1
    return parts.pop()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("drivers: [{type: volumes, directory: /run/disks}]", True),
        *((host(path), True) for path in ("/dev/sd*", "/dev/nvme0", "/dev/disk/by-id/ata-*", "/dev/sg[0-9]", "/dev/*")),
        *((host(path), False) for path in ("/dev/ttyUSB*", "/dev/sgx_enclave", "/dev/loop-control", "/dev/snd")),
        ("devices: [{name: disk, groups: [{paths: [{path: /dev/vdb}]}]}]", True),
        ("- {devicematch: '^sd.*$', nummaxdevices: 1}", True),
        ("- {devicematch: ^fuse$, nummaxdevices: 1}", False),
    ],
)
def test_config_decides(manifests, config, expected):
    assert can_check_disks(manifests(config=config)) == expected


def test_driver_or_operator_can_ask(manifests, driver):
    assert can_check_disks(manifests(driver("Manifests(disks=True)")))
    assert can_check_disks(manifests("--disks", config=host("/dev/my-volume")))


def test_second_container_has_proc_and_no_token_config_or_port(manifests):
    printed = manifests(config=host("/dev/sdb"))

    [second] = printed.pod["initContainers"]
    volumes = {each["name"]: each for each in printed.pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]].get("hostPath") for each in second["volumeMounts"]}
    assert mounted == {
        "/host/proc": {"path": "/proc"},
        "/run/devlet-disk-users": None,
        "/var/run/secrets/kubernetes.io/serviceaccount": None,
    }
    assert not {"ports", "env"} & second.keys()
    assert printed.container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
