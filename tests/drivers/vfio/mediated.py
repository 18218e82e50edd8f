"""Mediated devices in a hand-made /sys, laid out as Linux's vfio-mediated-device.rst says."""

from devlet.platform.files import ensure_link


def add_mdev(root, parent, group, type_id="nvidia-222", name="GRID T4-1B"):
    """`parent` is a folder below `root`. Returns the UUID."""
    uuid = f"4b20d080-1b54-4048-85b3-{group:012}"
    kind, members = parent / "mdev_supported_types" / type_id, root / f"sys/kernel/iommu_groups/{group}/devices"
    for folder in (kind, members, parent / uuid, root / "dev/vfio"):
        folder.mkdir(parents=True, exist_ok=True)
    if name:
        (kind / "name").write_text(f"{name}\n")
    for link, target in {
        parent / uuid / "mdev_type": kind,
        parent / uuid / "iommu_group": members.parent,
        members / uuid: parent / uuid,
        root / "sys/bus/mdev/devices" / uuid: parent / uuid,
    }.items():
        ensure_link(link, "../" * len(link.parent.relative_to(root).parts) + str(target.relative_to(root)))
    for node in ("vfio", str(group)):
        (root / "dev/vfio" / node).touch()
    return uuid
