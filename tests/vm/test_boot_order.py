"""A power cut on a node with two agents: one on the host, under systemd, and the DaemonSet's.

The guest's first process is a script. So systemd runs as a user's manager, which orders units in the same way.
The emulated processor is so slow that the agent on the host can lose its race with the kubelet. Its pod therefore has a
controller, as the manual advises. tests/node/test_reboot.py shows the race being won.
"""

import os
import shlex
import sys
from pathlib import Path

import pytest

from dev import harness
from dev.harness.objects import replica_set
from tests.vm.adapters import ANSWER, exchange
from tests.vm.installed import JOURNAL

SYSTEMD = "/lib/systemd/systemd"
DRIVER = "early.example.com"
RULE = "{usb: {serial: A1}, ttyPath: /dev/adapter, mode: '0666'}"
FILES = {
    "/etc/devlet/devlet.yaml": (
        f"drivers: [{{type: host, name: {DRIVER}, api: device-plugin, resources: {{adapter: {RULE}}}}}]"
    ),
    "/labvm/units/devlet.service": (Path(__file__).parents[2] / "deploy/devlet.service").read_text(),
    # The guest has no journal, and its processor is slow.
    "/labvm/units/devlet.service.d/guest.conf": (
        "[Service]\nStandardOutput=append:/var/log/devlet.log\nTimeoutStartSec=infinity"
    ),
    # The kubelet and containerd must not take the folder for a sign that systemd manages the node's cgroups.
    "/labvm/units/kubelet.service": """
        [Service]
        ExecStartPre=rmdir /run/systemd/system
        ExecStartPre=cp /var/log/devlet.log /run/before-kubelet.log
        ExecStart=bash /run/kubelet.sh
    """,
    "/labvm/units/node.target": "[Unit]\nWants=devlet.service kubelet.service",
    "/labvm/start-kubelet.sh": f"""
        mkdir -p /run/systemd/system /run/user/0 /sys/fs/cgroup/units
        echo $$ >/sys/fs/cgroup/units/cgroup.procs
        export XDG_RUNTIME_DIR=/run/user/0 SYSTEMD_UNIT_PATH=/labvm/units:
        exec {SYSTEMD} --user --unit=node.target --log-target=console >>/var/log/devlet.log 2>&1
    """,
}


@pytest.fixture
def host_agent(guest):
    """Runs an agent now, and has systemd start it at the next boot."""
    if not os.path.exists(SYSTEMD):
        pytest.skip("the guest runs this machine's systemd: apt-get install systemd")
    writes = (f"mkdir -p {Path(path).parent}; echo {shlex.quote(text)} >{path}" for path, text in FILES.items())
    guest.shell(f"""
        {"; ".join(writes)}
        mkdir -p /opt/devlet/bin; ln -s {Path(sys.executable).with_name("devlet")} /opt/devlet/bin/devlet
        setsid /opt/devlet/bin/devlet run --config /etc/devlet/devlet.yaml </dev/null >/var/log/first.log 2>&1 &
        sync
    """)
    yield
    print(guest.shell("rm /labvm/start-kubelet.sh; sync; cat /var/log/first.log /var/log/devlet.log || true"))


def test_replica_sets_get_their_devices_back_and_the_rejected_pod_is_deleted(cluster, guest, host_agent, namespace):
    def pods(app):
        found = cluster.api.find("Pod", namespace.name, labels=f"app={app}")
        return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in found}

    def running(app):
        return namespace.wait_for(app, lambda: next((name for name, at in pods(app).items() if at == "Running"), None))

    with guest.serial_adapter("A1") as adapter, guest.serial_adapter("B2") as other:
        assert [adapter.plug(port=2), other.plug(port=1)] == ["ttyUSB0", "ttyUSB1"]
        cluster.wait_allocatable(f"{DRIVER}/adapter", 1)
        user = {"runAsUser": 1000, "runAsGroup": 1000}
        early = harness.pod("early", limits={f"{DRIVER}/adapter": 1}, script=ANSWER, securityContext=user)
        namespace.apply(replica_set(early), replica_set(harness.pod("late", limits={f"{JOURNAL}/limit": 1})))
        exchange(namespace, adapter, running("early"))
        first = running("late")
        guest.shell("sync")

        guest.reset()

        assert guest.wait_until(f"readlink -e {adapter.link}") == "/dev/ttyUSB1"
        assert "discovered 1 " in guest.wait_until("cat /run/before-kubelet.log")
        namespace.wait_event(first, "UnexpectedAdmissionError")
        namespace.wait_for(
            "a new replica, and no failed one",
            lambda: first not in (now := pods("late")) and list(now.values()) == ["Running"],
        )
        exchange(namespace, adapter, running("early"))
        assert guest.shell("stat -c '%a %G' /dev/ttyUSB1") == "660 dialout"
        print(pods("early"))
        for app in ("early", "late"):
            cluster.api.delete("ReplicaSet", app, namespace.name)
        namespace.delete(*namespace.pods())
