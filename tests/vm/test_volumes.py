from tests.vm.installed import APIS, VOLUMES, output_of, pod_with

LINK = "/dev/disk/by-id/virtio-vol-ab12c"


def test_hot_plugged_disk_is_read_and_written_through_each_api_and_withdrawn_when_removed(
    cluster, guest, namespace, make_disk
):
    file = make_disk("blank")
    guest.plug_disk("disk", file, serial="vol-ab12c")

    seen = []
    for api in APIS:
        cluster.wait_allocatable(f"{VOLUMES}/vol-ab12c", 1)
        script = f"head -c 5 {LINK}; printf {api} | dd of={LINK} conv=notrunc,fsync status=none"
        seen += output_of(namespace, pod_with(namespace, api, VOLUMES, "vol-ab12c", script=script))
    assert [*seen, file.read_bytes()[:5].decode()] == ["blank", "limit", "claim"]

    cluster.wait_allocatable(f"{VOLUMES}/vol-ab12c", 1)
    guest.unplug("disk")
    cluster.wait_allocatable(f"{VOLUMES}/vol-ab12c", 0)
    namespace.wait_for("the disk to leave the slices", lambda: not cluster.devices(VOLUMES))
