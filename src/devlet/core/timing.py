"""The agent's waits, in seconds, each with its reason. Tests shorten them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timing:
    # Allocate has no deadline, and holds up the admission of every pod on the node.
    allocate_wait: float = 30
    first_retry: float = 0.1
    # A prepare has a pod waiting on it; a failing release or monitor may go on for days.
    slowest_prepare_retry: float = 3
    slowest_retry: float = 60
    # The kubelet's plugin watcher acts within about 1 s of seeing a socket.
    registration_wait: float = 5
    # A restarted kubelet lists no pods for about 1 s, then some of them.
    kubelet_settle: float = 5
    # From an answer of ours until the kubelet's files and the host's processes show the pod or container.
    start_grace: float = 4
    # How often to look at a pod whose end no event will announce. Releases are due within 10 s.
    holder_poll: float = 1
    # How long a driver waits at start for the agent's other drivers to say what their pods hold.
    neighbour_start: float = 10
    # The safety net under events.
    sweep: float = 60
    # The kubelet tries a failed prepare again after 60 to 90 s.
    reservation: float = 120
    # Gathers a burst of hardware events into one discovery.
    settle: float = 0.02
    # The same for the writes that make up one edit of the config.
    config_settle: float = 0.1
    # After a change of holders, the call that made it is answered before what is offered is worked out again.
    answer_first: float = 0.01
    # A vanished device is listed as unhealthy for this long: some kubelets crash if it goes during its Allocate.
    departure: float = 0.25
    # The kubelet wipes slices when it starts, and retries that for up to 5 minutes. For so long after a
    # registration the watch is not trusted alone, as it may have stalled.
    wipe_window: float = 330
    wipe_check: float = 7
    # The kubelet forgets a device's health 30 s after it was last sent.
    health_resend: float = 10
    # A discovery that takes this long no longer vouches for any device.
    hung_discover: float = 20
    # How long calls in flight, and then the stop hook, get at shutdown. A pod has 30 s by default.
    drain: float = 5
