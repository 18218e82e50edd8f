"""Refuses a container whose resources would hide each other's devices.

The kubelet merges the answers for all of a container's resources. Of two for one path or variable it keeps either, and
only logs that. Allocate cannot prevent it, as it does not say which container it is for. By the pre-start call, the
kubelet's checkpoint has every answer for the container, including those of other plugins.
"""

from collections.abc import Mapping

from devlet.kubelet.given import first_clash, places_in
from devlet.model.clashes import Clash, is_path, variable_place
from devlet.platform.root import HostRoot
from devlet.plugins.deviceplugin.holders import Holders


def refuse_clash(holders: Holders, root: HostRoot, resource: str, slots: Mapping[str, str]) -> None:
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
