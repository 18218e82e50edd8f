"""Enforces `allowedNamespaces` under the Device Plugin API.

Allocate does not name the pod, so the check is made in PreStartContainer, when the kubelet has recorded whose the slots
are. The kubelet repeats a refused call for as long as the pod exists, and counts the slots as taken all that time.
"""

import contextlib
from collections.abc import Mapping

from devlet.core.inventory import Inventory
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.kubelet.checkpoints import first_clash, places_in
from devlet.model.clashes import Clash, is_path, variable_place
from devlet.model.errors import Failure
from devlet.model.namespaces import refusal
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot
from devlet.plugins.deviceplugin.holders import HolderTracker


def _has_run_with_its_devices(record: Record, holders: HolderTracker) -> bool:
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


async def check_namespace(record: Record, usage: DeviceUsage, inventory: Inventory, holders: HolderTracker) -> None:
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


# MERGED: Refuses a container whose resources would hide each other's devices.
# MERGED:
# MERGED: The kubelet merges the answers for all of a container's resources. Of two for one path or variable it keeps either, and
# MERGED: only logs that. Allocate cannot prevent it, as it does not say which container it is for. By the pre-start call, the
# MERGED: kubelet's checkpoint has every answer for the container, including those of other plugins.


def refuse_clash(holders: HolderTracker, root: HostRoot, resource: str, slots: Mapping[str, str]) -> None:
    """Only before a pod's first start: a holder that runs already, or was adopted, keeps what it has."""
    records = [
        record
        for record in holders.holding(resource, slots)
        if record.device_plugin.answered and not record.device_plugin.started
    ]
    if not records:
        return
    variables = {variable_place(name) for record in records for each in record.devices for name in each.edits.env}
    entries = holders.checkpoint.read() or ()
    for own in (entry for entry in entries if entry.resource == resource and not entry.slots.isdisjoint(slots)):
        ours = {place: value for place, value in places_in(own).items() if is_path(place) or place in variables}
        for other in entries:
            beside = (other.pod_uid, other.container) == (own.pod_uid, own.container) and other is not own
            if beside and (place := first_clash(ours, places_in(other), root)):
                raise Clash(
                    f"{resource} and {other.resource} both need {place} in container {own.container}, each for "
                    "something else; give each resource its own, or ask for them in different containers"
                )
