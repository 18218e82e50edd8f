"""The checks that can keep a container from starting, and that need to know which pod it belongs to.

Allocate names only slots, the kubelet's IDs for shares of devices. It names neither the pod nor the container, so these
checks cannot run there. They run in PreStartContainer, by when the kubelet's checkpoint file says whose the slots are.
Each raises `Failure` with the reason. The kubelet then repeats the call for as long as the pod exists, and counts the
slots as taken all that time.

A `Record` is the agent's own note of one pod's allocation. It is "adopted" if the agent found the pod already running,
and then it has no answer of ours.
"""

import contextlib
from collections.abc import Mapping

from devlet.core.inventory import Inventory
from devlet.core.record import Record
from devlet.core.usage import DeviceUsage
from devlet.kubelet.checkpoints import first_clash, places_in
from devlet.kubelet.pods import PodState
from devlet.model.clashes import Clash, is_path, variable_place
from devlet.model.errors import Failure
from devlet.model.namespaces import refusal
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot
from devlet.plugins.deviceplugin.holders import HolderTracker


async def check_namespace(record: Record, usage: DeviceUsage, inventory: Inventory, holders: HolderTracker) -> None:
    """Enforce `allowedNamespaces`. A pod that has already run with the devices keeps them."""
    # An edit of the config may have moved a device to another resource since Allocate, so both resources count.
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


def _has_run_with_its_devices(record: Record, holders: HolderTracker) -> bool:
    """An adopted record counts only if the kubelet has made a log link for a container that has the devices.

    Adoption marks any pod with a process as started, and even a refused pod has one in its sandbox or in a sidecar.
    """
    if not record.device_plugin.started or record.device_plugin.answered is not None:
        return record.device_plugin.started
    # A log link leads into /var/log/pods/NAMESPACE_NAME_UID/CONTAINER.
    log_folders = tuple(f"_{entry.pod_uid}/{entry.container}" for entry in holders.identify([record])[record])
    for name in names_in(holders.pods.links_folder):
        with contextlib.suppress(OSError):  # The file has gone, or is not a link.
            if str((holders.pods.links_folder / name).readlink().parent).endswith(log_folders):
                return True
    return False


def check_single_pod(record: Record, slots: Mapping[str, str], holders: HolderTracker) -> None:
    """Refuse slots that the kubelet has given to two live pods (https://github.com/kubernetes/kubernetes/pull/137534).

    The call does not say which of the two it is for, so neither may start.
    """
    uids = {entry.pod_uid for entry in holders.identify([record])[record] if not entry.slots.isdisjoint(slots)}
    live = sorted(uid for uid, state in holders.pods.states(uids).items() if state is not PodState.ABSENT)
    if len(live) > 1:
        raise Failure(f"the kubelet has given these devices to the pods with UIDs {', '.join(live)}; keep only one")


def check_other_resources(resource: str, slots: Mapping[str, str], holders: HolderTracker, root: HostRoot) -> None:
    """Refuse a container in which two resources, of any plugins, would put different things at one path or variable.

    The kubelet merges the answers for all of a container's resources. Of two that clash it keeps either, and only logs
    that (deviceRunContainerOptions in pkg/kubelet/cm/devicemanager/pod_devices.go). The check is made only before a
    pod's first start: a pod that already runs, or was adopted, keeps what it has.
    """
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
            same_container = (other.pod_uid, other.container) == (own.pod_uid, own.container)
            if same_container and other is not own and (place := first_clash(ours, places_in(other), root)):
                raise Clash(
                    f"{resource} and {other.resource} both need {place} in container {own.container}, each for "
                    "something else; give each resource its own, or ask for them in different containers"
                )
