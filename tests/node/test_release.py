"""A device is released soon after its pod has stopped, and never before."""

import time

import pytest

from dev.soak.rig import FOREVER, hold

PROMISED_SECONDS = 10
GRACE_SECONDS = 6
# The agent goes by a pod's volumes if it has any, and otherwise by its processes.
VOLUMES = {"token": True, "bare": False}


def now():
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def note_end_after(seconds):
    """For a container with no devices."""
    return f'sleep {seconds}; read now _ </proc/uptime; echo "$now end $HOSTNAME none" >>/shared/journal'


def create_with_and_without_volumes(rig, namespace, name, script, **spec):
    names = [f"{name}-{kind}" for kind in VOLUMES]
    for each, token in zip(names, VOLUMES.values(), strict=True):
        namespace.apply(rig.pod(each, "device-plugin", script, automountServiceAccountToken=token, **spec))
    return names


def wait_noted(rig, namespace, what, pod):
    return namespace.wait_for(f"the {what} of {pod}", lambda: rig.noted(what, pod))[0]


def wait_released(rig, namespace, device):
    """When it was."""
    return namespace.wait_for(
        f"the release of {device}", lambda: [line.seconds for line in rig.noted("released") if line.device == device]
    )[0]


def test_dp_device_is_released_within_10_s_of_its_pods_end(cluster, namespace, make_rig):
    rig = make_rig(6)
    rig.start_agent()
    cluster.wait_allocatable(rig.resource, 6)
    deleted = create_with_and_without_volumes(rig, namespace, "deleted", hold(FOREVER))
    # These last until the agent has gone back to waiting for events.
    finished = create_with_and_without_volumes(rig, namespace, "finished", hold(5))
    init_only = create_with_and_without_volumes(rig, namespace, "init-only", note_end_after(4), init=hold(0))

    for pod in [*finished, *init_only]:
        device = wait_noted(rig, namespace, "start", pod).device
        namespace.wait_phase(pod, "Succeeded")
        # The holder is the pod, which outlives its init container.
        ended = rig.noted("end", pod)[-1].seconds
        assert 0 <= wait_released(rig, namespace, device) - ended < PROMISED_SECONDS, pod

    asked = now()
    namespace.delete(*deleted)
    for pod in deleted:
        device = wait_noted(rig, namespace, "start", pod).device
        assert 0 <= wait_released(rig, namespace, device) - asked < PROMISED_SECONDS, pod


def test_dp_device_stays_with_an_init_container_that_the_kubelet_does_not_list(namespace, make_rig):
    rig = make_rig(3)
    agent = rig.start_agent()
    pods = create_with_and_without_volumes(rig, namespace, "init-only", "true", init=hold(FOREVER))
    held = [wait_noted(rig, namespace, "start", pod).device for pod in pods]
    agent.kill()
    agent.start()

    # The sweep that releases this pod's device has looked at the others too.
    other = rig.run(namespace, rig.pod("brief", "device-plugin", hold(0)))
    wait_released(rig, namespace, other)

    status = rig.status()
    assert [status[device]["state"] for device in held] == ["held", "held"]
    assert [line.device for line in rig.noted("release")] == [other]


@pytest.mark.parametrize(
    ("first", "second", "volumes"),
    [
        ("device-plugin", "device-plugin", "bare"),
        ("device-plugin", "dra", "token"),
        ("dra", "device-plugin", "token"),
        ("dra", "dra", "bare"),
    ],
)
def test_force_deleted_pod_keeps_its_device_until_it_has_stopped(cluster, namespace, make_rig, first, second, volumes):
    rig = make_rig(1)
    rig.start_agent()
    spec = {"automountServiceAccountToken": VOLUMES[volumes], "terminationGracePeriodSeconds": GRACE_SECONDS}
    rig.run(namespace, rig.pod("stubborn", first, hold(FOREVER, ignores_sigterm=True), **spec))
    namespace.wait_phase("stubborn", "Running")

    # Once the kubelet has begun an ordinary deletion, a forced one no longer shortens the grace period.
    asked = now()
    cluster.api.delete("Pod", "stubborn", namespace.name)
    namespace.wait_event("stubborn", "Killing")
    namespace.delete("stubborn", force=True)
    rig.run(namespace, rig.pod("next", second, hold(FOREVER)))

    order = [line.what for line in rig.journal()]
    assert order == ["prepare", "prepared", "start", "release", "released", "prepare", "prepared", "start"]
    assert rig.noted("release")[0].seconds > asked + GRACE_SECONDS
