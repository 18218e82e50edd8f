"""A power cut under running pods. The guest loses /run, its processes, and whatever it had not written to its disk."""

import os

from tests.vm.adapters import ANSWER, exchange, pods_with_adapters
from tests.vm.installed import HOST, JOURNAL, pod_with

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def test_claim_outlasts_a_reboot_and_the_devices_of_a_rejected_pod_are_released(cluster, guest, namespace):
    def journal(device):
        lines = guest.shell(f"cat /var/lib/kubelet/plugins/{JOURNAL}/*/journal").splitlines()
        return [tuple(line.split()[1:]) for line in lines if line.split()[0] == device]

    guest.shell(f"rm -f /var/lib/kubelet/plugins/{JOURNAL}/*/journal")  # Other tests use this driver too.
    with pods_with_adapters(cluster, guest, namespace, also=JOURNAL) as adapters:
        before = guest.shell(BOOT_ID)

        guest.reset()

        after = guest.shell(BOOT_ID)
        assert after != before
        # The kernel finds the adapters in the order of their ports, so each has the other's tty now.
        ttys = [os.path.basename(guest.wait_until(f"readlink -e {each.link}")) for each in adapters.values()]
        assert ttys == ["ttyUSB1", "ttyUSB0"]

        exchange(namespace, adapters["claim"], "claim")
        assert journal("claim") == [("prepare", "1", before), ("prepare", "2", after)]

        # The kubelet admits its pods again before the agent's pod has started, and rejects one that has a limit.
        namespace.wait_event("limit", "UnexpectedAdmissionError")
        namespace.wait_phase("limit", "Failed")
        namespace.wait_for("the rejected pod's release", lambda: len(journal("limit")) > 1)
        assert journal("limit") == [("prepare", "1", before), ("release", "1", after)]

        cluster.wait_allocatable(f"{HOST}/adapter", 1)
        namespace.apply(pod_with(namespace, "limit", HOST, "adapter", name="next", script=ANSWER))
        exchange(namespace, adapters["limit"], "next")

        namespace.delete(*namespace.pods())
        assert journal("claim")[2:] == [("release", "2", after)]
