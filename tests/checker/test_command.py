"""`devlet check` as a user runs it: its reports, its errors, and what the plugin can and cannot reach."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from xml.etree import ElementTree

import click.testing
import pytest

from devlet.checker import launcher, rules
from devlet.checker.verdicts import Verdict, as_junit
from devlet.cli.app import app
from devlet.model.errors import ConfigError
from devlet.sim import until

HERE = Path(__file__).parent
CHECK = [sys.executable, "-m", "devlet", "check"]
TOY = [sys.executable, str(HERE / "plugin.py")]
# In a user namespace of its own, whose limit this is, and with no capabilities.
NO_NAMESPACES = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all "$@"'
PLANTED = """
mount -t tmpfs none /var/lib && mount -t tmpfs none /run && mkdir -p /var/lib/kubelet /run/nri /run/secrets &&
touch /var/lib/kubelet/real /run/nri/real /run/secrets/real && "$@"; find /var/lib /run -type f | sort >&2
"""


def run(*argv, **options):
    return subprocess.run(argv, capture_output=True, text=True, **options)


def in_namespace(script, *argv, **options):
    if run("unshare", "-Urm", "true").returncode:
        pytest.skip("this machine allows no user namespace")
    return run("unshare", "-Urm", "sh", "-c", script, "sh", *argv, **options)


def test_command_sees_only_the_simulated_node_and_leaves_nothing(tmp_path):
    (home := tmp_path / "home/.kube").mkdir(parents=True)
    (home / "real").touch()
    (temporary := tmp_path / "tmp").mkdir()
    script = f"""
        touch /var/lib/kubelet/new /var/run/cdi/new /etc/cdi/{tmp_path.name} || exit 9
        echo "found: $(find /var/lib /run {home} -name real)"
        echo "$NODE_NAME $GIVEN $TOKEN$KUBERNETES_SERVICE_HOST $(grep -c 127.0.0.1 $KUBECONFIG)"
    """
    env = {"HOME": str(home.parent), "TMPDIR": str(temporary), "TOKEN": "secret", "KUBERNETES_SERVICE_HOST": "real"}
    argv = [*CHECK, "--rule=starts", "--env=GIVEN=a=b", "-o", "json", "--", "sh", "-c", script]

    done = in_namespace(PLANTED, *argv, env=os.environ | env)

    [rule] = json.loads(done.stdout)["rules"]
    assert (rule["name"], rule["result"], rule["saw"]) == ("starts", "failed", "it exited with status 0")
    assert rule["output"] == ["found: ", "node-1 a=b  1"]
    warning, *files = done.stderr.splitlines()
    assert "for real" in warning
    assert files == ["/run/nri/real", "/run/secrets/real", "/var/lib/kubelet/real"]
    assert not Path("/etc/cdi", tmp_path.name).exists()
    assert list(temporary.iterdir()) == []


def test_without_namespaces_a_driver_is_checked_and_a_command_refused():
    done = in_namespace(NO_NAMESPACES, *CHECK, f"{HERE}/drivers.py:Sound", "--rule=valid-cdi", "--rule=stable-ids")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "8 passed, 0 failed, 0 not applicable")

    done = in_namespace(NO_NAMESPACES, *CHECK, "--", "true")
    assert done.returncode == 2
    assert launcher.NO_NAMESPACES in done.stderr


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
async def test_no_process_outlives_the_checker(tmp_path, number):
    mark = uuid.uuid4().hex
    argv = [*CHECK, "--", "sh", "-c", f"setsid sh -c 'touch {tmp_path}/up; sleep 600; : {mark}' & sleep 600"]
    with subprocess.Popen(argv, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE) as checker:
        await until((tmp_path / "up").exists)
        checker.send_signal(number)
        assert b"Traceback" not in checker.communicate()[1]
    await until(lambda: not run("pgrep", "-f", mark).stdout)
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == [tmp_path / "up"]


@pytest.mark.usefixtures("namespaces")
def test_failure_has_status_1_and_shows_the_effect_and_the_plugins_words():
    done = run(*CHECK, "--rule=registers", "--", *TOY, "exits")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "FAILED  starts: it exited with status 1",
        f"        On a cluster: {rules.RULES['starts'].effect}",
        "        | no \\x1b[31mlicence found",
        "n/a     registers: starts failed",
        "0 passed, 1 failed, 1 not applicable",
    ]


def test_junit_is_well_formed_whatever_the_plugin_said():
    outcomes = ["passed", "failed", "not-applicable"]
    verdicts = [Verdict("starts", "No devices.", outcome, "<\0é\ud800") for outcome in outcomes]
    suite = ElementTree.fromstring(as_junit(verdicts))[0]
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "failure", "skipped"]


def test_skipping_a_rule_leaves_out_those_that_need_it():
    assert rules.RULES.keys() - {rule.name for rule in rules.choose([], ["stops-on-sigterm"])} == {
        "stops-on-sigterm",
        "cleans-up-on-sigterm",
    }


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", "--config"),
        ("a.py:A -- true", "--config"),
        ("--rule start -- true", "'starts'"),
        ("--skip starts -- true", "--skip"),
        ("--kubernetes 1.20 -- true", "--kubernetes '1.20'"),
        ("--parameters [] -- true", "--parameters '[]'"),
        ("--env =1 -- true", "--env '=1'"),
        ("--timeout nan -- true", "--timeout nan"),
        ("-- /no/such/program", "/no/such/program"),
        ("missing.py:Driver", "missing.py"),
    ],
)
@pytest.mark.usefixtures("namespaces")
def test_bad_usage_is_a_config_error(arguments, named):
    error = click.testing.CliRunner().invoke(app, ["check", *arguments.split()]).exception
    assert isinstance(error, ConfigError)
    assert named in str(error)
