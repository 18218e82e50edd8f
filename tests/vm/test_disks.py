"""The checks on disks, against a real kernel and a real udev."""

import contextlib
import json

from tests.vm.installed import VOLUMES, pod_with
from tests.vm.test_discovery import devices_command

LABELLED = "/dev/disk/by-label/mine"


@contextlib.contextmanager
def udev_held_back(guest):
    guest.shell("udevadm settle; udevadm control --stop-exec-queue")
    try:
        yield
    finally:
        guest.shell("udevadm control --start-exec-queue; udevadm settle")


def swap_disk(guest, node, file, serial=None):
    """Replace the disk "first" with one that gets the same kernel name."""
    guest.unplug("first")
    guest.wait_until(f"! test -e {node}")
    guest.plug_disk("second", file, serial=serial)
    guest.wait_until(f"test -b {node}")


def scan(guest, **entries):
    """By entry, the IDs on offer and the reasons for the rest."""
    config = json.dumps({"drivers": [{"name": f"{name}.example.com", **entry} for name, entry in entries.items()]})
    return {
        name.partition(".")[0]: (
            [device["id"] for device in report["devices"] if not device["fault"]],
            " ".join([*(each["reason"] for each in report["skipped"]), *(d["fault"] or "" for d in report["devices"])]),
        )
        for name, report in devices_command(guest, config).items()
    }


def host(**rule):
    return {"type": "host", "resources": {"disk": rule}}


def test_link_with_no_serial_does_not_lead_to_the_disk_that_took_its_name(guest, make_disk):
    guest.plug_disk("first", make_disk("first"))
    guest.wait_until("test -b /dev/vdb")
    guest.shell("udevadm settle; mkfs.ext4 -q -L mine /dev/vdb")
    guest.wait_until(f"test -b {LABELLED}")
    volumes = {"type": "volumes", "directory": "/dev/disk/by-label", "match": "mine", "allowedNamespaces": {"*": ["a"]}}
    entries = {"volumes": volumes, "host": host(path=LABELLED)}
    assert [len(offered) for offered, _ in scan(guest, **entries).values()] == [1, 1]

    with udev_held_back(guest):
        swap_disk(guest, "/dev/vdb", make_disk("other"))
        assert guest.shell(f"head -c 5 {LABELLED}") == "other"
        for offered, reasons in scan(guest, **entries).values():
            assert (offered, "earlier disk" in reasons) == ([], True)


def test_host_driver_withholds_each_way_to_a_disk_that_is_in_use(guest, make_disk):
    for name in ("free", "open", "hidden"):
        guest.plug_disk(name, make_disk(name), serial=name)
        guest.wait_until(f"test -b /dev/disk/by-id/virtio-{name}")
    stick = {"driver": "file", "filename": str(make_disk("stick"))}
    guest.qmp("blockdev-add", **{"node-name": "stick"}, driver="raw", file=stick)
    guest.plug("stick", "usb-storage", drive="stick", port="4")
    guest.wait_until("test -b /dev/sda; modprobe sg; test -c /dev/sg0")
    entries = {"virtio": host(path="/dev/vd*"), "usb": host(usb={"vendor": "46f4"}), "sg": host(path="/dev/sg0")}
    guest.shell("mkfs.ext4 -q /dev/sda; mkfs.ext4 -q /dev/disk/by-id/virtio-hidden; mkdir -p /run/stick")
    programs = guest.shell(
        "mount /dev/sda /run/stick\n"
        "sleep 600 </dev/disk/by-id/virtio-open >/dev/null 2>&1 & echo $!\n"
        "unshare -m sh -c 'mount /dev/disk/by-id/virtio-hidden /run/stick; exec sleep 600' >/dev/null 2>&1 & echo $!"
    ).split()
    try:
        guest.wait_until(f"grep -q sleep /proc/{programs[1]}/comm")
        found = scan(guest, **entries)
    finally:
        guest.shell(f"kill {' '.join(programs)}; umount /run/stick")

    offered, reasons = found["virtio"]
    assert offered == ["vdb"]
    assert all(words in reasons for words in ("vda", "vdc is open", "vdd is mounted"))
    for way in ("usb", "sg"):
        assert (found[way][0], "sda is mounted" in found[way][1]) == ([], True)


def test_container_that_restarts_before_the_agent_has_seen_a_new_disk_does_not_get_it(
    cluster, guest, namespace, make_disk
):
    link, mine = "/dev/disk/by-id/virtio-vol-ab12c", make_disk("first")
    guest.plug_disk("first", mine, serial="vol-ab12c")
    cluster.wait_allocatable(f"{VOLUMES}/vol-ab12c", 1)
    node = guest.shell(f"readlink -e {link}").strip()
    script = f"echo $(head -c 5 {link}) >>/reads/log; until rm /reads/exit 2>/dev/null; do sleep 0.5; done"
    pod = pod_with(namespace, "claim", VOLUMES, "vol-ab12c", script=script)
    pod["spec"] |= {"restartPolicy": "Always", "volumes": [{"name": "reads", "hostPath": {"path": "/run/reads"}}]}
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "reads", "mountPath": "/reads"}]
    guest.shell("mkdir -p /run/reads")
    namespace.apply(pod)
    guest.wait_until("grep first /run/reads/log")

    def has_restarted_or_was_refused():
        status = json.dumps(namespace.get("Pod", "claim")["status"])
        return "no longer the disk" in status or "other" in guest.shell("cat /run/reads/log")

    [agent] = guest.shell("grep -la -- '--listen=:[0-9]' /proc/[0-9]*/cmdline 2>/dev/null | cut -d/ -f3").split()
    guest.shell(f"kill -STOP {agent}")
    try:
        with udev_held_back(guest):
            swap_disk(guest, node, make_disk("other"), serial="vol-zz999")
            guest.shell("touch /run/reads/exit")
            namespace.wait_for("the container's restart", has_restarted_or_was_refused)
    finally:
        guest.shell(f"kill -CONT {agent} || true")  # its liveness probe may have ended it

    assert guest.shell("cat /run/reads/log").split() == ["first"]
