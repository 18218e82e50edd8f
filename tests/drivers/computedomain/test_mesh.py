"""The tcp fabric, between loopback addresses."""

import asyncio
import contextlib
import re
import socket
from types import SimpleNamespace

import pytest

import devlet
from devlet.drivers.computedomain import daemon, mesh
from devlet.drivers.computedomain.mesh import TcpMesh
from devlet.drivers.computedomain.settings import Program, Settings
from devlet.platform.tasks import cancel
from devlet.sim import until
from tests.drivers.computedomain.cluster import NAME, NAMES
from tests.drivers.computedomain.memory import HOME

A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.4"


@pytest.fixture
def port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def visits(monkeypatch):
    """How each visit to a peer has ended: True for one that had reached it."""
    ends, visit = [], TcpMesh._dial

    async def recorded(self, name, address):
        end = False
        try:
            end = await visit(self, name, address)
            return end
        finally:
            ends.append(end)

    monkeypatch.setattr(TcpMesh, "_dial", recorded)
    return ends


@pytest.fixture
def start(cluster, port):
    async def start(node, address, key=b"key", uid="uid"):
        fabric = TcpMesh(key=key, uid=uid, node=node, address=address, port=port, changed=lambda: None)
        task = cluster.tasks.start(fabric.run())
        await until(lambda: not fabric.waiting_for())
        return fabric, task

    return start


def unreached(fabric):
    """The peers that its reason names."""
    return re.findall(r"\b[abc]\b", fabric.waiting_for() or "")


def follow(fabric, **addresses):
    fabric.update_nodes([{"name": name, "ipAddress": address} for name, address in addresses.items()], 0, True)


async def test_daemon_is_ready_while_it_reaches_every_peer(start):
    (a, _), (_, b) = await start("a", A), await start("b", B)
    follow(a, a=A, b=B, c=C)
    await until(lambda: unreached(a) == ["c"])
    await start("c", C)
    await until(lambda: not a.waiting_for())
    await cancel([b])
    await until(lambda: unreached(a) == ["b"])
    await start("b", B)
    await until(lambda: not a.waiting_for())


@pytest.mark.parametrize("other", [{"key": b"another"}, {"uid": "another"}, {"node": "c"}], ids=str)
async def test_whoever_else_has_a_peers_address_is_not_taken_for_it(start, visits, other):
    a, _ = await start("a", A)
    await start(**{"node": "b", "address": B, **other})
    follow(a, b=B)
    await until(lambda: len(visits) >= 2)
    assert unreached(a) == ["b"]


@pytest.mark.parametrize("sent", [b"", b"x" * 10, b"x" * 100], ids=["silence", "little", "garbage"])
async def test_stranger_gets_no_proof_and_is_no_peer(start, visits, port, monkeypatch, sent):
    a, _ = await start("a", A)
    await start("b", B)
    with monkeypatch.context() as impatient:
        impatient.setattr(mesh, "_HANDSHAKE_SECONDS", 0.1)
        reader, writer = await asyncio.open_connection(A, port)
        with contextlib.closing(writer):
            writer.write(sent)
            assert len(await reader.read()) == 32

        accepted = []
        server = await asyncio.start_server(lambda _, writer: (accepted.append(writer), writer.write(sent)), C, port)
        follow(a, c=C)
        await until(lambda: len(visits) >= 2)
        assert unreached(a) == ["c"]
    follow(a, b=B)
    await until(lambda: not a.waiting_for())
    for each in (server, *accepted):
        each.close()


async def test_departed_members_address_goes_to_another_domain_and_neither_is_disturbed(running, port, visits):
    meshes = {}

    def fabric_of(member, domain, who):
        own = {"node": who.node, "address": who.address, "port": port, "changed": member.changed}
        return meshes.setdefault((domain, who.node), TcpMesh(key=domain.uid.encode(), uid=domain.uid, **own))

    running.fabric_of, running.addresses = fabric_of, iter([A, B, C, B])
    old, new = running.add_domain("old"), running.add_domain("new")
    for domain, node, count in ((old, "a", 1), (old, "b", 2), (new, "a", 1)):
        running.label(domain, node)
        await until(lambda domain=domain, count=count: running.is_ready(domain, count))
    running.label(old, "b", value=None)
    await until(lambda: running.listed(old, "a", "nodes") == [f"0 a {A}"] and (old, "b") not in running.daemons)
    running.label(new, "b")
    await until(lambda: running.is_ready(new, 2) and running.listed(new, "a", "nodes") == [f"0 a {C}", f"1 b {B}"])
    await until(lambda: not meshes[new, "a"].waiting_for())

    visits.clear()
    follow(meshes[old, "a"], a=A, b=B)  # as one that has not heard yet
    await until(lambda: len(visits) >= 2)
    assert unreached(meshes[old, "a"]) == ["b"]
    running.delete(running.found(old))
    await until(lambda: not running.found(old))

    assert not any(visits)
    assert running.is_ready(new, 2)
    assert [meshes[new, node].waiting_for() for node in "ab"] == [None, None]


async def test_daemon_program_joins_from_its_pods_variables_or_says_why_not(cluster, port, tmp_path, monkeypatch):
    cluster.start_controller()
    cluster.label(domain := cluster.add_domain(), "a")
    pod = cluster.add("Pod", "daemon", HOME, {"labels": {NAMES.domain_label: domain.uid}}, spec={"nodeName": "a"})
    (tmp_path / "public").mkdir()
    (tmp_path / "key").write_text("key")
    for folder in ("CONTAINER_PATH", "KEY_FOLDER"):
        monkeypatch.setattr(daemon, folder, str(tmp_path))
    program = Program(["sleep", "99"], probe=["sh", "-c", "cat $COMPUTE_DOMAIN_NODES"], probe_output=f"0 a {A}")
    settings = Settings(port=port, daemon=program)
    driver = SimpleNamespace(name=NAME, settings=settings, kube=cluster.client(), host=SimpleNamespace(name="a"))
    with pytest.raises(devlet.Rejected, match="COMPUTE_DOMAIN_NAMESPACE"):
        await daemon.run_daemon(driver)
    variables = {f"COMPUTE_DOMAIN_{name.upper()}": value for name, value in vars(domain).items()}
    for name, value in (
        variables | {"POD_IP": A, "POD_UID": pod["metadata"]["uid"], "COMPUTE_DOMAIN_NODES": ""}
    ).items():
        monkeypatch.setenv(name, value)
    with socket.create_server((A, port)), pytest.raises(OSError, match="already in use"):
        await daemon.run_daemon(driver)

    cluster.tasks.start(daemon.run_daemon(driver))

    await until(lambda: cluster.is_ready(domain, 1))
