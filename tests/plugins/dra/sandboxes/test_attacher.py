"""`attach` and `detach`, against a runtime that serves NRI and runs the gate's script."""

import asyncio
import errno
import threading
from unittest import mock

import pytest

import devlet
from devlet.agent.control import SOCKET_NAME, ask
from devlet.core.attaching import AttachRunner
from devlet.core.start_gate import ContainerStartGate
from devlet.plugins.dra.sandboxes.attacher import SandboxAttacher
from devlet.plugins.dra.sandboxes.start_order import waiver_annotation
from devlet.sim import Container, PodFailure
from tests.boards import NAME, SHORT_DEADLINE, Boards, board, ids, request

FOLDER = f"/var/lib/kubelet/plugins/{NAME}"


class Links(Boards):
    """`log` has lines such as "attach b0 web", and "detach b0 web gone" if the namespace had gone."""

    def __init__(self):
        super().__init__(devices=[board(f"b{number}") for number in range(3)])
        self.log, self.sandboxes, self.joined = [], [], set()
        self.on_attach = self.on_detach = lambda allocation, sandbox: None
        self.on_release = lambda allocation: self.log.append(f"release {ids(allocation.devices)[0]}")

        def attach(driver, allocation, sandbox):
            assert sandbox.netns
            self._note("attach", allocation, sandbox)
            self.joined.add((allocation.id, sandbox.id))
            sandbox.state["undo"] = sandbox.id
            self.on_attach(allocation, sandbox)

        def detach(driver, allocation, sandbox):
            self._note("detach", allocation, sandbox)
            self.on_detach(allocation, sandbox)
            if sandbox.state.get("undo") == sandbox.id:
                self.joined.discard((allocation.id, sandbox.id))

        self.traits = {"attach": attach, "detach": detach, "apis": ["dra"]}

    def _note(self, hook, allocation, sandbox):
        self.sandboxes.append(sandbox)
        self.log.append(f"{hook} {ids(allocation.devices)[0]} {sandbox.pod_name}{'' if sandbox.netns else ' gone'}")


def failing(error, device=None):
    def hook(allocation, sandbox):
        if device in (None, *ids(allocation.devices)):
            raise error

    return hook


@pytest.fixture
async def node(make_node):
    node = await make_node(nri=True)
    node.nri.request_seconds = 20  # so that a crowded machine changes no outcome
    return node


@pytest.fixture
def links():
    return Links()


@pytest.fixture
def hang():
    """A hook that does not return until `hang.over.set()`."""

    def hook(*_):
        hook.over.wait()

    hook.over = threading.Event()
    yield hook
    hook.over.set()


async def start(node, links):
    agent = await node.start_agent(links.entry())
    await node.until(lambda: node.nri.plugins == [f"devlet-{NAME}"])
    return agent


async def impatient(node, seconds=2):
    node.nri.request_seconds = seconds
    await node.nri.restart()
    await node.until(lambda: node.nri.plugins)


async def insist(node, pod):
    """As the kubelet does with a container that it may not create yet."""
    async with asyncio.timeout(20):
        while True:
            try:
                return await node.sync_pod(pod)
            except PodFailure as failure:
                assert "is not attached yet" in str(failure)
                await asyncio.sleep(0.01)


async def command(node, name, **arguments):
    return await asyncio.to_thread(ask, node.path(FOLDER) / SOCKET_NAME, command=name, **arguments)


def assert_nothing_is_left(node, links):
    assert (links.joined, list(node.path(f"{FOLDER}/attached").iterdir())) == (set(), [])
    assert node.agents[-1].agent.supervisors[0].runtime.core.ledger.records == {}


@pytest.mark.parametrize("is_new", [False, True], ids=["state-change", "own-calls"])
async def test_claims_attach_in_order_once_and_again_for_a_new_sandbox(node, links, is_new):
    node.nri.own_calls = node.nri.namespaces_at_stop = is_new
    await start(node, links)
    claims = [node.claim(request("b0"), name="second"), node.claim(request("b1"), name="first")]
    pod = await node.run_pod("web", claims=claims)
    first = links.sandboxes[0]
    assert (first.id, first.netns, first.pod_uid) == (pod.sandbox.id, pod.sandbox.netns, pod.uid)
    assert [each.claim.name for each in first.allocations] == ["first", "second"]

    await node.nri.tell("RunPodSandbox", pod.sandbox)
    await impatient(node, 20)
    await node.restart_container(pod)
    assert links.log == ["attach b1 web", "attach b0 web"]
    holder = (await command(node, "status"))["devices"][0]["holders"][0]
    assert holder["sandboxes"] == [{"id": first.id, "pod": "default/web", "state": "attached"}]

    await node.kill_sandbox(pod)
    await node.sync_pod(pod)
    await impatient(node, 20)  # both sandboxes are listed
    await node.delete_pod(pod)
    assert links.log[:8] == ["attach b1 web", "attach b0 web", "detach b0 web", "detach b1 web"] * 2
    assert sorted(links.log[8:]) == ["release b0", "release b1"]
    assert [sandbox.id for sandbox in links.sandboxes] == [first.id] * 4 + [pod.sandbox.id] * 4
    assert_nothing_is_left(node, links)


async def test_claim_that_has_no_sandbox_yet_outlasts_a_restart(node, links):
    await start(node, links)
    pod = node.create_pod("web", claims=[node.claim(request("b0"))])
    await node.dra.prepare_pod(pod)
    await node.stop_agent()
    await start(node, links)

    await node.sync_pod(pod)
    assert (links.log, links.history()) == (["attach b0 web"], ["prepare b0"])


async def test_slow_attach_holds_all_of_its_pod_and_no_other_and_keeps_the_connection(node, links, hang):
    links.on_attach = hang
    await start(node, links)
    await impatient(node)
    connections, main = node.nri.connections, Container("main", claims=[node.claim(request("b0"))])
    pod = node.create_pod("web", init_containers=[Container("init")], containers=[main])
    # Its init container lists no claim, so only NRI can hold that one back. Such a pod needs the waiver.
    node.api.pods["default", "web"]["metadata"]["annotations"] = {waiver_annotation(NAME): "true"}

    with pytest.raises(PodFailure, match="is not attached yet: the driver is still at work"):
        await node.sync_pod(pod)
    assert pod.given == {}
    await node.delete_pod(await node.run_pod("unrelated"))
    hang.over.set()
    await insist(node, pod)
    assert (links.log, node.nri.dropped, node.nri.connections) == (["attach b0 web"], [], connections)


@pytest.mark.parametrize("error", [devlet.Rejected, devlet.NotYet, RuntimeError])
async def test_failed_attach_is_on_the_pod_and_is_undone_in_the_namespace(node, links, error):
    links.on_attach = failing(error("no cable\x1b[2J" + "!" * 9000))
    await start(node, links)
    pod = node.create_pod("web", claims=[node.claim(request("b0"), name="link")])
    with pytest.raises(PodFailure, match=r"default/link.*no cable") as failure:
        await node.sync_pod(pod)
    assert "\x1b" not in str(failure.value)
    assert "no cable" in (await command(node, "status"))["devices"][0]["reason"]

    links.on_detach = lambda allocation, sandbox: links.log.append(node.path(pod.sandbox.netns).exists())
    await node.delete_pod(pod)
    assert links.log[-3:] == ["detach b0 web", True, "release b0"]
    assert_nothing_is_left(node, links)


async def test_pods_that_come_and_go_with_no_agent_are_held_reported_and_detached(node, links):
    agent, claim = await start(node, links), node.claim(request("b0"))
    leaving, staying, replaced = [await node.run_pod(name, claims=[claim]) for name in ("leaving", "staying", "twice")]
    await agent.kill()
    links.log.clear()

    node.sandboxes.gate_seconds = 0
    await node.restart_container(staying)
    await node.finish_pod(leaving)
    await node.kill_sandbox(replaced)
    slipping = node.create_pod("slipping", containers=[Container("early"), Container("main", claims=[claim])])
    for pod in (replaced, slipping):
        with pytest.raises(PodFailure, match="is not attached to this pod"):
            await node.sync_pod(pod)
    node.sandboxes.gate_seconds = None
    waiting = asyncio.create_task(node.sync_pod(replaced))
    await node.until(lambda: replaced.held)
    await start(node, links)
    await waiting
    await insist(node, slipping)

    await node.until(lambda: len(links.log) == 4 and node.api.events)
    assert [line for line in links.log if "twice" in line] == ["detach b0 twice gone", "attach b0 twice"]
    assert {"detach b0 leaving gone", "attach b0 slipping"} < set(links.log)
    for pod in (leaving, staying, replaced, slipping):
        await node.delete_pod(pod)
    assert [(e["reason"], e["involvedObject"]["uid"]) for e in node.api.events] == [("AttachedLate", slipping.uid)]
    assert links.history() == ["prepare b0", "release b0"]
    assert_nothing_is_left(node, links)


async def test_agent_that_the_runtime_has_dropped_comes_back_and_attaches(node, links):
    await start(node, links)
    pod = node.create_pod("web", claims=[node.claim(request("b0"))])
    await node.dra.prepare_pod(pod)
    node.nri.request_seconds = 0
    await node.sandboxes.run(pod)
    node.nri.request_seconds = 20

    await insist(node, pod)
    assert (node.nri.dropped, links.log) == (["RunPodSandbox"], ["attach b0 web"])


async def test_reboot_detaches_the_old_sandbox_though_the_runtime_still_lists_it(node, links):
    await start(node, links)
    pod = await node.run_pod("web", claims=[node.claim(request("b0"))])
    await node.reboot()
    await start(node, links)
    await node.until(lambda: not links.joined)

    await node.sync_pod(pod)
    await node.delete_pod(pod)
    assert links.log == ["attach b0 web", "detach b0 web gone", "attach b0 web", "detach b0 web", "release b0"]
    assert_nothing_is_left(node, links)


async def test_release_detaches_what_the_runtime_never_reported(node, links):
    await start(node, links)
    pod = await node.run_pod("web", claims=[node.claim(request("b0"))])
    await node.nri.stop()
    await node.delete_pod(pod)
    assert links.log == ["attach b0 web", "detach b0 web gone", "release b0"]
    assert_nothing_is_left(node, links)


async def test_failing_detach_stops_no_other_and_holds_back_release_until_cleared(node, links):
    await start(node, links)
    pod = await node.run_pod("web", claims=[node.claim(request(id), name=id) for id in ("b0", "b1")])
    links.on_detach = failing(devlet.Rejected("stuck"), "b1")
    with pytest.raises(PodFailure, match="stuck"):
        await node.delete_pod(pod)
    assert links.log[2:4] == ["detach b1 web", "detach b0 web"]

    assert await command(node, "clear", device="b1")
    await node.delete_pod(pod)
    assert "release b1" not in links.log
    assert len(links.joined) == 1
    links.joined.clear()
    assert_nothing_is_left(node, links)


async def test_sandbox_that_ends_while_its_attach_queues_is_never_attached(node, links, hang):
    await start(node, links)
    await impatient(node, 0.5)
    links.on_attach, claim = hang, node.claim(request("b0"))
    slow, queued = (node.create_pod(name, claims=[claim]) for name in ("slow", "queued"))
    for pod in (slow, queued):
        await node.dra.prepare_pod(pod)
        await node.sandboxes.run(pod)
        await node.until(lambda: links.log)
    await node.delete_pod(queued)
    hang.over.set()

    await insist(node, slow)
    await node.delete_pod(slow)
    assert [line for line in links.log if "queued" in line] == []
    assert_nothing_is_left(node, links)


async def test_hung_attach_gets_its_detach_from_the_next_agent_and_only_when_it_has_ended(node, links, hang):
    links.on_attach = lambda *_: (hang(), links.log.append("attach ends"))
    first = await start(node, links)
    pod = node.create_pod("web", claims=[node.claim(request("b0"))])
    await node.dra.prepare_pod(pod)
    await node.sandboxes.run(pod)
    await node.until(lambda: links.joined)
    await node.nri.stop()
    node.dra.deadline = SHORT_DEADLINE
    with pytest.raises(PodFailure, match="a hook is still running"):
        await node.delete_pod(pod)

    await node.start_agent(links.entry(), wait=False)
    await first.stop()
    hang.over.set()
    await node.until(lambda: "release b0" in links.log)
    assert links.log == ["attach b0 web", "attach ends", "detach b0 web gone", "release b0"]
    assert links.joined == set()


async def test_successor_takes_over_the_connection_and_the_attachments(node, links):
    first = await start(node, links)
    pod = await node.run_pod("web", claims=[node.claim(request("b0"))])
    second = await node.start_agent(links.entry())
    assert node.nri.connections == 1
    await first.stop()
    await node.until(lambda: node.nri.connections == 2 and node.nri.plugins)
    await node.settled(second)

    await node.restart_container(pod)
    await node.delete_pod(pod)
    assert (links.log, node.api.events) == (["attach b0 web", "detach b0 web", "release b0"], [])
    assert_nothing_is_left(node, links)


@pytest.fixture
def container_asked_for_just_before_the_gate(monkeypatch):
    mark, create = AttachRunner._save_stage, SandboxAttacher.creating_container
    recorded, asked = asyncio.Event(), asyncio.Event()

    async def slow_mark(*arguments):
        await mark(*arguments)
        recorded.set()
        await asked.wait()

    async def late_create(*arguments):
        await recorded.wait()
        asked.set()
        await create(*arguments)

    monkeypatch.setattr(AttachRunner, "_save_stage", slow_mark)
    monkeypatch.setattr(SandboxAttacher, "creating_container", late_create)


@pytest.mark.usefixtures("container_asked_for_just_before_the_gate")
async def test_gate_that_cannot_be_opened_is_tried_again(node, links):
    await start(node, links)
    node.sandboxes.gate_seconds = 0
    pod = node.create_pod("web", claims=[node.claim(request("b0"))])
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch.object(ContainerStartGate, "open", side_effect=full),
        pytest.raises(PodFailure, match="No space left"),
    ):
        await node.sync_pod(pod)
    node.sandboxes.gate_seconds = 10
    assert (await insist(node, pod)).phase == "Running"


async def test_host_network_is_refused_at_prepare_or_else_at_the_container(node, links):
    await start(node, links)
    with pytest.raises(PodFailure, match=r"FailedPrepareDynamicResources.*hostNetwork"):
        await node.run_pod(claims=[node.claim(request("b0"))], host_network=True)
    node.api.forbid("get", "pods")
    with pytest.raises(PodFailure, match=r"CreateContainerError.*hostNetwork"):
        await node.run_pod(claims=[node.claim(request("b1"))], host_network=True)
    assert (await node.run_pod(host_network=True)).phase == "Running"
    assert links.log == []


async def test_claim_is_refused_until_nri_is_turned_on(make_node, links):
    node = await make_node()
    agent = await node.start_agent(links.entry(), wait=False)
    await node.until(lambda: node.watcher.plugin(NAME) and "--nri-socket" in str(agent.agent.unready()))
    pod = node.create_pod("web", claims=[node.claim(request("b0"))])
    with pytest.raises(PodFailure, match=r"/var/run/nri/nri.sock.*--nri-socket"):
        await node.sync_pod(pod)
    assert links.calls == []

    await node.nri.start()
    await insist(node, pod)
    assert links.log == ["attach b0 web"]


async def test_driver_without_sandbox_hooks_never_connects(node):
    await node.start_agent(Boards().entry())
    pod = await node.run_pod(claims=[node.claim(request("b0"))])
    assert (node.nri.connections, pod.main.hooks) == (0, [])
    assert not node.path(f"{FOLDER}/attached").exists()


async def test_claim_stays_usable_when_an_upgrade_takes_the_drivers_sandbox_hooks_away(node, links):
    await start(node, links)
    claim = node.claim(request())
    first = node.create_pod(claims=[claim])
    await insist(node, first)
    await node.stop_agent()
    links.traits = {"apis": ["dra"]}

    await node.start_agent(links.entry())

    await node.restart_container(first)
    second = await node.run_pod(claims=[claim])  # the kubelet gives it the CDI IDs that it kept
    for pod in (first, second):
        await node.delete_pod(pod)
    assert (node.cdi_files(), list(node.path(f"{FOLDER}/attached").iterdir())) == ([], [])
