"""How long the agent waits for things, in seconds, with the reason for each figure.

The waits are fields of one value so that tests and the simulator can shorten them. Users cannot configure them.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timing:
    # The kubelet sets no deadline on Allocate, and admits no other pod on the node until the call returns
    # (pkg/kubelet/cm/devicemanager/manager.go).
    allocate_wait: float = 30
    # A release that takes longer withholds its device, and Allocate stops waiting for it. A pod that Kubernetes has
    # sent for the device by then fails, so a shorter time would cost pods where a release takes a second or two.
    prompt: float = 3
    # How long a device is withheld after a failed prepare. The pause doubles up to the limit of CrashLoopBackOff.
    first_pause: float = 30
    longest_pause: float = 300
    # An Allocate that fails on a withheld device is answered this much later. The kubelet and the scheduler then know
    # of the device before the next pod comes.
    refusal_delay: float = 0.25
    # How often a disk that could not be written is tried again.
    disk_check: float = 3
    # The first pause after a failure. Later pauses double.
    first_retry: float = 0.1
    # A pod is waiting for a prepare, so its pauses stay short. A release or a monitor may keep failing for days.
    slowest_prepare_retry: float = 3
    slowest_retry: float = 60
    # The kubelet's plugin watcher acts within about 1 s of seeing a socket.
    registration_wait: float = 5
    # A restarted kubelet lists no pods for about 1 s, and then only some of them.
    kubelet_settle: float = 5
    # After we answer a call, the pod may take this long to show in the kubelet's files and the host's processes.
    start_grace: float = 4
    # How often to check a pod whose end causes no event. devlet promises a release within 10 s of a pod's end.
    holder_poll: float = 1
    # How long a driver waits at start for the agent's other drivers to say what their pods hold.
    neighbour_start: float = 10
    # How long a new agent may take to become ready before it gives a driver back to the old one.
    trial: float = 60
    # How long an agent on the host holds the kubelet back at boot, for its drivers to start and find held devices.
    boot_wait: float = 30
    # How often everything is checked again, in case an event was lost.
    sweep: float = 60
    # How long a device stays reserved for a waiting claim. The kubelet retries a failed prepare after 60 to 90 s.
    reservation: float = 120
    # By default the scheduler waits this long for a claim's binding conditions.
    binding: float = 600
    # Hardware events that are closer together than this cause one run of `discover`.
    settle: float = 0.005
    # Writes to the config file that are closer together than this count as one edit.
    config_settle: float = 0.1
    # Offers are worked out this long after holders change, so that the call that changed them is answered first.
    answer_first: float = 0.01
    # A vanished device is listed as unhealthy for this long. Some kubelets crash if it goes during its Allocate.
    departure: float = 0.25
    # The kubelet deletes the node's ResourceSlices when it starts, and retries that for up to 5 minutes. For this long
    # after a registration, the slices are also listed every `wipe_check`, because the watch may have stalled.
    wipe_window: float = 330
    wipe_check: float = 7
    # The kubelet forgets a device's health 30 s after it was last sent.
    health_resend: float = 10
    # Once `discover` has run for this long, the health of every claimed device is reported as unknown.
    hung_discover: float = 20
    # A fault that is there when a driver starts evicts nobody before this. The driver may still be finding its devices.
    evict_after_start: float = 30
    # A replugged device must have stayed for this long before its container is restarted. udev takes about a second.
    replug_settle: float = 2
    # The least time between two reports to the cluster view. The answer to a request does not wait.
    report_pause: float = 5
    # How long calls in flight, and then the stop hook, each get at shutdown. A pod has 30 s by default.
    drain: float = 5
