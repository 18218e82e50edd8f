"""`devlet devices` on a real kernel's /sys and /dev, with udev's own links. These tests need no kubelet."""

import json
import sys

from tests.vm.installed import HOST, VOLUMES, config_text


def devices_command(guest, config):
    """What `devlet devices` reports in the guest, by driver."""
    write = f"cat >/run/devlet.yaml <<'YAML'\n{config}\nYAML\n"
    printed = guest.shell(f"{write}{sys.executable} -m devlet devices --config /run/devlet.yaml -o json")
    return {report["name"]: report for report in json.loads(printed)["drivers"]}


def nodes_by_id(report):
    """The host paths of each device's nodes, by their paths in a container."""
    return {
        device["id"]: {node["containerPath"]: node["hostPath"] for node in device["deviceNodes"]}
        for device in report["devices"]
    }


def test_recipes_find_the_kernels_devices_and_leave_out_a_mounted_disk(guest, camera, make_disk):
    guest.plug_disk("free", make_disk("free"), serial="vol-free1")
    guest.plug_disk("used", make_disk("used"), serial="vol-used1")
    free = guest.wait_until("readlink -e /dev/disk/by-id/virtio-vol-free1")
    used = guest.wait_until("readlink -e /dev/disk/by-id/virtio-vol-used1")
    guest.shell(f"mkfs.ext4 -q {used}; mkdir -p /run/used; mount {used} /run/used")
    try:
        with guest.serial_adapter("A1") as adapter:
            tty = adapter.plug(port=3)
            found = devices_command(guest, config_text())
    finally:
        guest.run("umount", "/run/used")

    host = nodes_by_id(found[HOST])
    assert host.pop("usb-0403-A1")["/dev/adapter"] == f"/dev/{tty}"
    assert sorted(host.values(), key=sorted) == [
        {"/dev/dri/renderD128": "/dev/dri/renderD128"},
        {f"/dev/snd/{name}": f"/dev/snd/{name}" for name in ("controlC0", "pcmC0D0c", "timer")},
        {"/dev/video0": "/dev/video5"},
    ]
    assert nodes_by_id(found[VOLUMES]) == {"vol-free1": {"/dev/disk/by-id/virtio-vol-free1": free}}
    [withheld] = found[VOLUMES]["skipped"]
    assert (withheld["name"], "/run/used" in withheld["reason"]) == ("vol-used1", True)


def test_virtual_functions_are_offered_as_interfaces_and_their_card_is_not(guest, virtual_functions):
    interfaces = {"vf": {"functionsOf": ["enp1s0"]}, "others": {"names": ["enp1s0", "uplink"]}}
    config = json.dumps({"drivers": [{"type": "network", "name": "net.example.com", "interfaces": interfaces}]})

    [report] = devices_command(guest, config).values()

    attributes = [device["attributes"] for device in report["devices"]]
    assert {each["pciAddress"]: each["name"] for each in attributes} == virtual_functions
    assert {each["name"] for each in report["skipped"]} == {"enp1s0", "uplink"}
