import os
import re
import signal

import pytest

from devlet.drivers.computedomain import supervisor
from devlet.drivers.computedomain.imex import ImexFiles
from devlet.drivers.computedomain.settings import Program
from devlet.drivers.computedomain.supervisor import Supervisor
from devlet.platform.tasks import cancel
from devlet.sim import until

DAEMON = 'trap "echo reload >> log" HUP USR1; echo $$ >> log; while :; do sleep 0.05; done'


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").touch()
    return lambda: (tmp_path / "log").read_text().split()


def start(cluster, program):
    fabric = Supervisor(program, lambda: None)
    fabric.update_nodes([], 0, True)
    return fabric, cluster.tasks.start(fabric.run())


async def test_program_starts_again_when_it_ends_or_nodes_change_and_stops_with_the_daemon(cluster, log):
    fabric, task = start(cluster, Program(["sh", "-c", DAEMON]))
    await until(lambda: log() and not fabric.waiting_for())
    os.kill(int(log()[0]), signal.SIGKILL)
    await until(lambda: len(log()) == 2)
    fabric.update_nodes([], 0, True)
    await until(lambda: len(log()) == 3 and not fabric.waiting_for())
    await cancel([task])
    assert [pid for pid in log() if os.path.exists(f"/proc/{int(pid)}")] == []


async def test_program_that_needs_new_peers_to_be_ready_is_told_of_them(cluster, log, monkeypatch):
    monkeypatch.setattr(supervisor, "_STARTED_SECONDS", 0.1)
    fabric, _ = start(cluster, Program(["sh", "-c", DAEMON], "SIGHUP", ["grep", "-q", "reload", "log"]))
    await until(lambda: log() and "status 1" in fabric.waiting_for())
    fabric.update_nodes([], 0, True)
    await until(lambda: not fabric.waiting_for())
    assert log()[1:] == ["reload"]


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (Program(["/no/such"]), "/no/such .*No such file"),
        (Program(["sh", "-c", "exit 3"]), "sh .*status 3"),
        (Program(["sleep", "99"], probe=["/no/such"]), "sleep .*probe.*No such file"),
        (Program(["sleep", "99"], probe=["sleep", "99"]), "sleep .*probe.*too long"),
        (Program(["sleep", "99"], probe=["echo", "NOT READY"], probe_output="READY"), "sleep .*status 0.*'NOT READY'"),
    ],
)
async def test_reason_says_what_is_wrong_with_the_program(cluster, monkeypatch, program, reason):
    monkeypatch.setattr(supervisor, "_PROBE_SECONDS", 0.2)
    fabric, _ = start(cluster, program)
    await until(lambda: re.match(reason, fabric.waiting_for() or ""))


async def test_pretend_imex_gets_its_files_a_signal_for_new_peers_and_a_restart_for_new_names(
    cluster, log, tmp_path, monkeypatch
):
    scripts = {"nvidia-imex": f'test -s "$2" || exit; {DAEMON}', "nvidia-imex-ctl": "test -s log && echo READY"}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    files = ImexFiles(tmp_path, hosts, "uid", "192.0.2.0", "rack.1")
    fabric = Supervisor(files.program, lambda: None, files.write)
    cluster.tasks.start(fabric.run())

    def follow(cliques):
        nodes = [{"index": n, "ipAddress": f"192.0.2.{n}", "cliqueID": clique} for n, clique in cliques.items()]
        fabric.update_nodes(nodes, 2, True)
        return [" ".join(line.split()[:2]) for line in hosts.read_text().splitlines()]

    own = ["127.0.0.1 localhost", "192.0.2.0 domain-uid-0000"]
    assert follow({0: "rack.1", 1: "rack.1", 2: "rack.2"}) == [*own, "192.0.2.1 domain-uid-0001"]
    await until(lambda: not fabric.waiting_for())
    config = dict(line.split("=") for line in (tmp_path / "imexd.cfg").read_text().splitlines())
    assert (config["BIND_INTERFACE_IP"], config["IMEX_NODE_CONFIG_FILE"]) == ("192.0.2.0", f"{tmp_path}/nodes.cfg")
    assert (tmp_path / "nodes.cfg").read_text().split() == [f"domain-uid-{n:04}" for n in range(18)]

    assert follow({0: "rack.1"}) == own
    await until(lambda: log()[1:] == ["reload"])
    follow({0: "rack.1", 20: "rack.1"})
    await until(lambda: len(log()) > 2 and log()[-1].isdigit())
    assert len((tmp_path / "nodes.cfg").read_text().split()) == 21
