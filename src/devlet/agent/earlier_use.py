"""Tells a first start from one whose ledger has been deleted.

Both find no ledger. But if devlet has served the driver on this node before, it has left traces outside the ledger's
files. Another plugin that served the same resources leaves none of these, so a migration still counts as a first start.
"""

from devlet.agent.options import Options, driver_dir
from devlet.kubelet import checkpoints
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot


def has_signs_of_use(driver: str, root: HostRoot, options: Options) -> bool:
    links = f"{driver_dir(options.kubelet_dir, driver)}/links"
    if any(name.startswith(f"k8s.{driver}-claim_") for name in names_in(root.path(options.cdi_dir))):
        return True
    if names_in(root.path(links)):
        return True
    # The kubelet keeps each answer to Allocate, and devlet's answers name the links.
    file = root.path(options.device_plugin_dir) / checkpoints.DEVICE_CHECKPOINT
    entries = checkpoints.Checkpoint(file, checkpoints.parse_devices).read() or ()
    return any(f"{links}/".encode() in entry.answer for entry in entries)
