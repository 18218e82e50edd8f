"""Whether a pod is done with its devices. The Device Plugin API has no call that says so."""

from dataclasses import dataclass

from devlet.kubelet.pods import Folder


@dataclass(frozen=True, kw_only=True)
class Signs:
    superseded: bool
    """The kubelet is giving the same slots to another pod, so it takes this one for ended, or has forgotten it."""
    kubelet_settled: bool
    """It answers, and has been up for long enough that it is not in the middle of filling its list."""
    slots_listed: bool
    pod_listed: bool | None
    """For a pod whose only holder is an init container, whether it is listed. None if its name is not known."""
    once_listed: bool
    """The kubelet that runs now has listed the pod at some time."""
    finished: bool
    """The kubelet still knows the pod, and no longer lists it."""
    folder: Folder
    running: bool | None
    """Whether it has a process. None if the host's processes cannot be seen."""
    started: bool
    """A container has been let start with the devices in this boot."""
    recent: bool
    """The kubelet was answered so lately that the other signs may not show it yet."""


def is_in_doubt(signs: Signs) -> bool:
    """Whether the pod may have stopped, going by all but `running` and `finished`."""
    unlisted = signs.kubelet_settled and not signs.pod_listed
    taken_down = signs.folder in (Folder.ABSENT, Folder.UNMOUNTED)
    return signs.superseded or (not signs.slots_listed and (unlisted or taken_down))


def has_stopped(signs: Signs) -> bool:
    """False on any doubt."""
    if signs.running or signs.slots_listed or not (signs.superseded or signs.kubelet_settled):
        return False
    if signs.started and signs.folder in (Folder.ABSENT, Folder.UNMOUNTED):
        return True
    if signs.recent and (signs.started or not signs.superseded):
        return False
    if not signs.superseded:
        # With no name to look for, a pod between two runs of a container looks like one that has ended.
        unnamed = signs.pod_listed is None and signs.folder not in (Folder.ABSENT, Folder.UNKNOWN)
        # A restarted kubelet lists no pods for as long as it waits for the runtime or the API server.
        unheard_of = signs.folder in (Folder.MOUNTED, Folder.BARE) and not (signs.once_listed or signs.finished)
        if signs.pod_listed or unnamed or unheard_of:
            return False
    if not signs.started or signs.folder is Folder.UNKNOWN:
        return True
    return signs.folder is Folder.BARE and (signs.running is False or signs.finished)
