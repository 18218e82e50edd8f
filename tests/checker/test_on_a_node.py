"""`devlet check` runs no hook on a machine whose pods may be using the devices, unless it is told to."""

import subprocess
import sys

import pytest

APART = ["unshare", "--map-root-user", "--mount"]
# A socket file that nothing listens on, in a /var/lib that only this test sees.
NODE = """
mount -t tmpfs tmpfs /var/lib; mkdir -p /var/lib/kubelet/device-plugins
"$1" -c 'import socket; socket.socket(socket.AF_UNIX).bind("/var/lib/kubelet/device-plugins/kubelet.sock")'
exec "$@"
"""


@pytest.mark.parametrize(("flags", "status", "runs"), [([], 2, False), (["--on-node"], 1, True)])
def test_plugin_runs_on_a_node_only_on_request(tmp_path, flags, status, runs):
    if subprocess.run([*APART, "true"], capture_output=True).returncode:
        pytest.skip("it needs a mount namespace of its own")
    check = [sys.executable, "-m", "devlet", "check", "--rule=starts", *flags, "--", "touch", "ran"]

    done = subprocess.run([*APART, "sh", "-ec", NODE, "sh", *check], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, (tmp_path / "ran").exists()) == (status, runs), done.stderr
