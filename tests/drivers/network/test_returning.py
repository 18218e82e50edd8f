"""The function vf0 is back from its pod as net1, on the real kernel. The interface `other` is the node's."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

APART = ["unshare", "--map-root-user", "--net"]
LINKS = "ip link add other index 71 type veth peer name xother; ip link add net1 index 70 type veth peer name xnet1"
OWN_ALTNAME = "ip link property add dev net1 altname vf0"


@pytest.fixture
def release(tmp_path):
    if subprocess.run([*APART, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace of its own")

    def run(before, *during, launcher=()):
        program = [*launcher, sys.executable, Path(__file__).with_name("returning.py"), tmp_path, *during]
        command = [*APART, "sh", "-ec", f'{LINKS}; {before}; exec "$@"', "sh", *program]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return SimpleNamespace(**json.loads(done.stdout), log=done.stderr)

    return run


def test_old_name_that_udev_made_an_altname_becomes_the_name_again(release):
    after = release("ip link property add dev net1 altname enx01 altname vf0 altname ens9")
    assert (after.function, after.error, after.log) == (["vf0", "enx01", "ens9"], None, "")


@pytest.mark.parametrize(
    ("taking", "other"),
    [("ip link set other name vf0", ["vf0"]), ("ip link property add dev other altname vf0", ["other", "vf0"])],
)
@pytest.mark.parametrize("racing", [False, True])
def test_release_ends_and_leaves_alone_an_interface_that_has_taken_the_name(release, taking, other, racing):
    after = release("true", taking) if racing else release(taking)
    assert (after.function, after.other, after.error) == (["dev70"], other, None)
    assert all(name in after.log for name in ("vf0", "dev70", other[0]))


def test_release_ends_when_the_fallback_name_is_taken_too(release):
    after = release("ip link property add dev other altname vf0 altname dev70")
    assert (after.function, after.error) == (["net1"], None)


@pytest.mark.parametrize(
    ("before", "udev", "names"),
    [
        ("true", OWN_ALTNAME, ["vf0"]),
        (OWN_ALTNAME, OWN_ALTNAME, ["vf0"]),
        (OWN_ALTNAME, "ip link set net1 name vf0", ["vf0"]),
        ("true", "ip link set net1 name lan7; ip link property add dev lan7 altname vf0", ["lan7", "vf0"]),
    ],
)
def test_udev_may_change_the_names_between_the_look_and_the_rename(release, before, udev, names):
    after = release(before, udev)
    assert (after.function, after.error) == (names, None)


def test_interface_that_the_node_has_put_to_use_is_not_touched(release):
    after = release(f"{OWN_ALTNAME}; ip address add 192.0.2.1/24 dev net1")
    assert (after.function, after.error) == (["net1", "vf0"], None)
    assert "192.0.2.1" in after.log


def test_refused_rename_names_the_interface_the_cause_and_the_fix(release):
    after = release("true", launcher=["setpriv", "--bounding-set=-net_admin"])
    assert after.function == ["net1"]
    assert all(words in after.error for words in ("net1", "vf0", "not permitted", "privileged"))
