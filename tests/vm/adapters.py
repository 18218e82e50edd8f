"""Pods that talk over USB serial adapters."""

import contextlib
import itertools

from tests.vm.installed import HOST, ask_for, pod_with

# It answers each line with the pod's name, and ends when the adapter fails, as the manual advises.
ANSWER = """
exec 3<>/dev/adapter; stty raw -echo <&3
trap exit TERM
while read -r line; do echo "$line"; echo "$HOSTNAME got $line" >&3; done <&3 & wait
exit 1
"""
# This one runs on with its dead node, and exits with 0 when it is told to stop.
ANSWER_OR_HANG = ANSWER.replace("trap exit TERM", "trap 'exit 0' TERM").replace("exit 1", "sleep 2147483647 & wait")
SERIALS = {"limit": "A1", "claim": "B2"}
_MESSAGES = itertools.count()


def exchange(namespace, adapter, pod):
    """Send a new line to the adapter until that pod answers it. Bytes that are sent while it is closed may be lost."""
    message = f"{adapter.id}-{next(_MESSAGES)}"
    polls = itertools.count()

    def answered():
        if next(polls) % 5 == 0:  # QEMU queues some of them, and the pod would be slow to answer hundreds.
            adapter.send(f"\n{message}\n".encode())
        return f"{pod} got {message}\n".encode() in adapter.received()

    namespace.wait_for(f"pod {pod} to answer on {adapter.id}", answered)


@contextlib.contextmanager
def pods_with_adapters(cluster, guest, namespace, also=None, script=ANSWER):
    """Run the pods "limit" and "claim", each with one of two like adapters. Yields the adapters by pod.

    The first pod's adapter is ttyUSB0 on port 2, and the second's is ttyUSB1 on port 1. With `also`, each pod has a
    device of that driver too, from the resource that is named like the pod.
    """
    with guest.serial_adapter(SERIALS["limit"]) as first, guest.serial_adapter(SERIALS["claim"]) as second:
        adapters = {"limit": first, "claim": second}
        for number, (api, adapter) in enumerate(adapters.items()):
            assert adapter.plug(port=2 - number) == f"ttyUSB{number}"
            cluster.wait_allocatable(f"{HOST}/adapter", number + 1)
            pod = pod_with(namespace, api, HOST, "adapter", script=script, restartPolicy="Always")
            if also:
                ask_for(namespace, pod, api, also, api)
            namespace.apply(pod)
            exchange(namespace, adapter, api)
        yield adapters
