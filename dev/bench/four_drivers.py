"""One agent with the `host`, `gpu`, `vfio` and `network` drivers, each of which has devices.

The GPUs and the VFIO functions are in a generated sysfs, which is mounted for this agent only.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from dev.bench import deviceplugin
from dev.bench.gpus import GPUS
from dev.bench.plugin import Plugin
from dev.bench.rig import Entry, Rig
from dev.harness.fake_nvml import FakeNvml
from devlet.platform.files import ensure_link

_GROUPS = range(40, 48)
_WITH_SYSFS = 'for folder in bus kernel; do mount --bind "$0/sys/$folder" "/sys/$folder"; done; exec "$@"'


def _add_functions(sysfs: Path) -> None:
    """Add NIC functions that are bound to vfio-pci, each in an IOMMU group of its own."""
    (driver := sysfs / "bus/pci/drivers/vfio-pci").mkdir(parents=True)
    for number, group in enumerate(sysfs / f"kernel/iommu_groups/{each}" for each in _GROUPS):
        (function := sysfs / f"devices/pci0000:3b/0000:3b:00.{number}").mkdir(parents=True)
        for name, text in {"vendor": "0x8086", "device": "0x10ca", "class": "0x020000", "numa_node": "0"}.items():
            (function / name).write_text(f"{text}\n")
        (group / "devices").mkdir(parents=True)
        (function / "driver").symlink_to(driver)
        (function / "iommu_group").symlink_to(group)
        for folder in (group, sysfs / "bus/pci"):
            (folder / "devices" / function.name).symlink_to(function)
    # The agent keeps the node's /sys/devices, so each link must lead to the generated one by its full path.
    for link in [each for each in sysfs.rglob("*") if each.is_symlink()]:
        ensure_link(link, str(link.resolve()))


@contextlib.contextmanager
def serving(rig: Rig) -> Iterator[tuple[Plugin, list[str]]]:
    """The ready agent and its entries' names. The node must have the GPUs' device nodes already."""
    node, fake = rig.cluster.node, FakeNvml(rig.cluster.logs / rig.fresh_name(), gpus=GPUS)
    _add_functions(fake.root / "sys")
    script = 'mkdir -p /dev/vfio; for name; do mknod "/dev/vfio/$name" c 60 "$((100 + (n += 1)))"; done'
    node.run("sh", "-ec", script, "sh", "vfio", *map(str, _GROUPS))
    cni_path = re.findall('bin_dir = "(.*)"', node.path(f"{node.settings['REALNODE']}/containerd.toml").read_text())
    ipam = {"type": "host-local", "ranges": [[{"subnet": "192.0.2.0/24"}]]}
    network = {"cniVersion": "1.0.0", "name": "lan", "plugins": [{"type": "bridge", "ipam": ipam}]}
    settings: dict[str, Entry] = {
        "host": {"resources": {"card": {"path": f"{deviceplugin.new_folder(rig)}/*"}}},
        "gpu": {"nvidia": {"driverRoot": str(fake.root)}},
        "vfio": {"resources": {"nic": {"pci": {"vendor": "8086", "device": "10ca"}}}},
        "network": {"cniPath": cni_path, "networks": {"lan": {"config": network}}},
    }
    names = {kind: rig.driver_name() for kind in settings}
    entries = [{"type": kind, "name": names[kind], **each} for kind, each in settings.items()]
    under = ["unshare", "--mount", "sh", "-ec", _WITH_SYSFS, str(fake.root)]
    try:
        with rig.devlet(names["host"], entries, "both", under=under) as agent:
            agent.wait_ready()
            yield agent, list(names.values())
    finally:
        node.run("rm", "-rf", "/dev/vfio")
