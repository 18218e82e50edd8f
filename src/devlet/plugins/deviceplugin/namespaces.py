"""Enforces `allowedNamespaces` under the Device Plugin API.

Allocate does not name the pod, so the check is made in PreStartContainer, when the kubelet has recorded whose the slots
are. The kubelet repeats a refused call for as long as the pod exists, and counts the slots as taken all that time.
"""

import contextlib

from devlet.core.inventory import Inventory
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.model.errors import Failure
from devlet.model.namespaces import refusal
from devlet.platform.files import names_in
from devlet.plugins.deviceplugin.holders import Holders


def _has_run_with_its_devices(record: Record, holders: Holders) -> bool:
    """Adoption marks any pod with a process as started, and a refused pod has one in its sandbox or in a sidecar.

    So an adopted record, which has no answer of ours, counts only if the kubelet has made a log link for a container
    that has the devices.
    """
    if not record.device_plugin.started or record.device_plugin.answered is not None:
        return record.device_plugin.started
    log_folders = [f"_{entry.pod_uid}/{entry.container}" for entry in holders.identify([record])[record]]
    for name in names_in(holders.pods.links_folder):
        with contextlib.suppress(OSError):  # it has gone, or is no link
            if str((holders.pods.links_folder / name).readlink().parent).endswith(tuple(log_folders)):
                return True
    return False


async def check_namespace(record: Record, usage: DeviceUsage, inventory: Inventory, holders: Holders) -> None:
    """Raises Failure unless the record's pod may start. A pod that has run with the devices keeps them."""
    # An edit of the config may have moved a device to another resource since Allocate.
    devices = [*record.devices, *filter(None, map(usage.device, record.shares))]
    restricted = [
        (resource, rules)
        for resource in dict.fromkeys(device.resource for device in devices)
        for rules in inventory.namespace_rules(record.id, resource)
        if rules.restricts(resource)
    ]
    if not restricted or _has_run_with_its_devices(record, holders):
        return
    namespace = await holders.namespace_of(record)
    for resource, rules in restricted:
        if namespace is None:
            raise Failure(
                f"the resource {resource} is for certain namespaces only, and devlet cannot tell this pod's yet; "
                "if only an init container asks for it, give an app container the same limit"
            )
        if not rules.allows(resource, namespace):
            raise Failure(refusal(resource, namespace))
