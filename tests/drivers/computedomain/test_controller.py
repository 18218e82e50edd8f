import asyncio
import itertools
from types import SimpleNamespace

import pytest

import devlet
from devlet.drivers.computedomain import controller, daemon
from devlet.drivers.computedomain.leader import LeaderElection
from devlet.drivers.computedomain.names import MEMBER
from devlet.drivers.computedomain.settings import Settings
from devlet.drivers.computedomain.status import compute_status
from devlet.kube.api import ApiError
from devlet.platform.tasks import cancel
from devlet.sim import until
from tests.drivers.computedomain.cluster import NAME, NAMES, TEMPLATE, Cluster
from tests.drivers.computedomain.memory import HOME


async def formed(cluster, *nodes, name="job", count=0):
    domain = cluster.add_domain(name, count)
    cluster.label(domain, *nodes)
    await until(lambda: cluster.is_ready(domain, len(nodes)))
    return domain


def is_blocked_by(cluster, domain, template):
    [condition] = cluster.status(domain).get("conditions", [{}])
    return condition.get("reason") == "NotSetUp" and f"{TEMPLATE} {template}" in condition["message"]


async def live_and_end(cluster, last_write):
    """Whether the first controller got as far as that write."""
    kube = cluster.client(last_write=last_write)

    async def replace_when_dead(first):
        await until(lambda: kube.is_dead)
        await cancel([first])
        cluster.start_controller()

    cluster.tasks.start(replace_when_dead(cluster.start_controller(kube)))
    cluster.tasks.start(cluster.run_daemon_sets())
    domain = await formed(cluster, "b", "c")
    [key] = cluster.all("Secret")
    cluster.label(domain, "a")
    await until(lambda: cluster.is_ready(domain, 3) and len(cluster.all(TEMPLATE)) == 2)
    assert cluster.column(domain, "index") == {"b": 0, "c": 1, "a": 2}
    assert cluster.leftovers() == [
        "ComputeDomain", *[MEMBER] * 3, "DaemonSet", *["Pod"] * 3, *[TEMPLATE] * 2, "Secret"
    ]  # fmt: skip
    assert cluster.all("Secret") == [key]
    cluster.delete(cluster.found(domain))
    await until(lambda: not cluster.leftovers())
    return kube.is_dead


async def test_controller_killed_after_any_write_ends_in_the_same_state(tmp_path):
    for last_write in itertools.count(1):
        cluster = Cluster(tmp_path)
        try:
            if not await live_and_end(cluster, last_write):
                break
        finally:
            await cluster.tasks.stop()
    assert last_write > 12


async def test_teardown_keeps_what_daemons_use_until_they_end_or_time_is_up(cluster, monkeypatch):
    cluster.start_controller(kube := cluster.client())
    domain = cluster.add_domain()
    cluster.label(domain, "a")
    cluster.start_daemon(domain, "a")  # nothing ends it, as on a node that is down
    await until(lambda: cluster.is_ready(domain, 1))

    cluster.delete(cluster.found(domain))
    await until(lambda: not cluster.all("DaemonSet") and cluster.listed(domain, "a", "nodes") == [])
    assert cluster.leftovers() == ["ComputeDomain", MEMBER, "Pod", TEMPLATE, "Secret"]
    monkeypatch.setattr(controller, "_TEARDOWN_SECONDS", 0)
    await until(lambda: cluster.leftovers() == ["Pod"])

    deleted = dict.fromkeys((kind, name) for verb, kind, name in kube.writes if verb == "delete")
    daemons = NAMES.daemon(domain.uid)
    assert list(deleted) == [
        (TEMPLATE, "job"), ("DaemonSet", daemons), (TEMPLATE, daemons), (MEMBER, NAMES.member(domain.uid, "a"))
    ]  # fmt: skip


@pytest.mark.parametrize("finalizers", [[], ["other.example.org/slow"]])
async def test_orphans_are_swept_and_other_domains_are_left_alone(cluster, finalizers):
    first = cluster.start_controller()
    cluster.tasks.start(cluster.run_daemon_sets())
    kept = await formed(cluster, "a", name="kept")
    before = cluster.leftovers()
    gone = await formed(cluster, "a")
    await cancel([first])
    cluster.delete(cluster.edit(cluster.found(gone), metadata={"finalizers": finalizers}))

    cluster.start_controller()

    await until(lambda: cluster.leftovers() == ["ComputeDomain"] * len(finalizers) + before)
    assert cluster.is_ready(kept, 1)


async def test_template_of_somebody_else_is_reported_and_never_touched(running):
    theirs = running.add(TEMPLATE, "job", "default")
    blocked = running.add_domain()
    await until(lambda: is_blocked_by(running, blocked, "job"))
    running.delete(running.found(blocked))
    await until(lambda: running.leftovers() == [TEMPLATE])
    assert running.all(TEMPLATE) == [theirs]

    domain = running.add_domain()
    running.add(TEMPLATE, NAMES.daemon(domain.uid), "tenant", {"labels": {NAMES.domain_label: domain.uid}})
    await until(lambda: is_blocked_by(running, domain, "job"))
    running.delete(theirs)
    await until(lambda: running.status(domain)["conditions"][0]["reason"] == "WaitingForNodes")
    assert len(running.all(TEMPLATE, HOME)) == len(running.all(TEMPLATE, "default")) == 1


async def test_indices_outlast_daemons_and_down_nodes_and_a_free_one_is_used_again(running):
    domain = await formed(running, "a", "b", "c")
    address = running.column(domain, "ipAddress")["a"]
    await running.end_daemon(domain, "a")
    await until(lambda: running.column(domain, "ipAddress")["a"] not in (None, address) and running.is_ready(domain, 3))

    running.edit(running.node("c"), status={"conditions": [{"type": "Ready", "status": "Unknown"}]})
    running.label(domain, "b", value=None)
    await until(lambda: running.message(domain).endswith(" c") and len(running.all(MEMBER)) == 2)
    running.label(domain, "d")

    await until(lambda: running.column(domain, "index") == {"a": 0, "d": 1, "c": 2})
    assert running.column(domain, "ipAddress")["c"] is None
    await until(lambda: [line.split()[1] for line in running.listed(domain, "c", "nodes")] == ["a", "d"])


async def test_deposed_controller_with_an_old_view_moves_no_index(running):
    domain = await formed(running, "b")
    old_view = running.found(domain)
    running.label(domain, "c")
    await until(lambda: running.is_ready(domain, 2))

    with pytest.raises(devlet.KubeError) as raised:
        await controller.Controller(NAMES, running.client(), None)._patch(old_view, "status", status={"nodes": []})

    assert raised.value.status == 409
    assert running.column(domain, "index") == {"b": 0, "c": 1}


async def test_peers_are_the_running_pods_of_this_domain(running):
    domain = await formed(running, "a", "b")
    running.add_workload(domain, "of-an-earlier-domain", "a", "198.51.100.9", scheduled="2020-01-01T00:00:00Z")
    running.add_workload(running.add_domain(namespace="tenant"), "foreign", "a", "198.51.100.8")
    first = running.add_workload(domain, "w0", "a", "198.51.100.1")
    running.add_workload(domain, "w1", "b", "198.51.100.2")
    await until(lambda: running.listed(domain, "b", "peers") == ["0 w0 198.51.100.1", "1 w1 198.51.100.2"])

    running.edit(first, status={"phase": "Succeeded"})

    await until(lambda: running.listed(domain, "b", "peers") == ["1 w1 198.51.100.2"])


@pytest.mark.parametrize(
    ("said", "pod", "believed"),
    [
        ("192.0.2.1", {}, True),
        ("192.0.2.1", {"status": {"podIP": "192.0.2.2"}}, False),
        ("192.0.2.1", {"spec": {"nodeName": "b"}}, False),
        ("a..b", {}, False),
    ],
)
async def test_member_is_believed_only_as_far_as_its_pod_agrees(cluster, said, pod, believed):
    spec = {"nodeName": "a", "ipAddress": said, "podUID": "pod", "ready": True}
    daemons = [{"metadata": {"uid": "pod"}, "spec": {"nodeName": "a"}, **pod}]
    found = cluster.found(cluster.add_domain())
    status = compute_status(
        found, nodes=[cluster.node("a")], members=[{"spec": spec}], daemons=daemons, pods=[], problem=None
    )
    assert (status["status"] == "Ready", "ipAddress" in status["nodes"][0]) == (believed, believed)


async def test_stray_member_goes_and_a_lost_one_comes_back(running, monkeypatch):
    monkeypatch.setattr(daemon, "_GRACE_SECONDS", 0)
    domain = await formed(running, "a")
    [real] = running.all(MEMBER)
    running.add(MEMBER, "second", HOME, {"labels": real["metadata"]["labels"]}, spec=real["spec"] | {"ready": False})
    await until(lambda: len(running.all(MEMBER)) == 1)
    assert running.is_ready(domain, 1)

    running.delete(real)

    await until(lambda: running.all(MEMBER) and running.is_ready(domain, 1))


async def test_domain_forms_after_an_outage(running, caplog):
    await formed(running, "a", name="first")
    domain = running.add_domain(nodes=2)
    running.clients[0].error = ApiError(0, "cannot reach the API server")
    running.label(domain, "a", "b")
    await until(lambda: "domain default/job: cannot reach the API server" in caplog.text)
    running.clients[0].error = None
    await until(lambda: running.is_ready(domain, 2))


async def test_controller_and_daemons_outlast_a_refused_token_and_say_why(running, caplog):
    domain = await formed(running, "a")
    for kube in running.clients:
        kube.error = ApiError(401, "the token has expired")
    running.notify("ComputeDomain")
    await until(lambda: sum(record.name.endswith(".loops") for record in caplog.records) >= 4)
    assert "the token has expired" in caplog.text

    for kube in running.clients:
        kube.error = None
    running.label(domain, "b")

    await until(lambda: running.is_ready(domain, 2) and len(running.listed(domain, "a", "nodes")) == 2)


async def test_refused_controller_ends_with_the_refusal_itself(cluster):
    kube = cluster.client()
    task = asyncio.create_task(controller.run_controller(SimpleNamespace(name=NAME, kube=kube, settings=Settings())))
    await until(lambda: cluster.listeners["Node"])
    kube.error = ApiError(403, "nodes is forbidden")
    cluster.notify("Node")
    with pytest.raises(devlet.KubeError, match="nodes is forbidden"):
        await task


async def test_one_leads_at_a_time_through_an_outage_and_a_stop(cluster):
    leading, most, kubes = set(), [], {name: cluster.client() for name in "ab"}

    def stand(name, seconds=0.5):
        async def work():
            leading.add(name)
            most.append(len(leading))
            try:
                await asyncio.Event().wait()
            finally:
                leading.discard(name)

        return cluster.tasks.start(LeaderElection(kubes[name], "lease", name, seconds).lead(work))

    stand("a")
    await until(lambda: leading == {"a"})
    second = stand("b")
    kubes["a"].error = ApiError(0, "cannot reach the API server")
    await until(lambda: leading == {"b"})
    await cancel([second])
    assert cluster.all("Lease")[0]["spec"]["holderIdentity"] == ""
    kubes["a"].error = None
    await until(lambda: leading == {"a"})
    assert set(most) == {1}


async def test_256_members_join_with_few_writes_each_and_keep_their_indices(running):
    domain, names = running.add_domain(nodes=256), [f"node-{number}" for number in range(256)]
    running.label(domain, *names[128:])
    await until(lambda: len(running.all(MEMBER)) == 128)
    early = running.column(domain, "index")
    running.label(domain, *names[:128])

    await until(lambda: running.is_ready(domain, 256), timeout=90)

    indices = running.column(domain, "index")
    assert len(early) == 128
    assert early.items() <= indices.items()
    assert sorted(indices.values()) == list(range(256))
    assert sum(len(kube.writes) for kube in running.clients) < 4 * 256
