"""A second agent starts beside the first, and takes over when that one ends."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dev import harness
from dev.soak.rig import APIS, FOREVER, hold
from dev.soak.takeover import gaps


@pytest.mark.parametrize("ending", ["terminate", "kill"])
@pytest.mark.matrix
def test_second_agent_takes_over_with_claims_served_throughout(cluster, namespace, make_rig, plugin_sockets, ending):
    if cluster.minor < 33:
        pytest.skip("this kubelet takes one registration for a driver")
    others = plugin_sockets()
    rig = make_rig(5)
    first = rig.start_agent()
    held = {api: rig.run(namespace, rig.pod(api, api, hold(FOREVER))) for api in APIS}
    slices = {each["metadata"]["uid"] for each in cluster.slices(rig.driver)}
    firsts = plugin_sockets() - others

    second = rig.start_agent()
    assert "waiting to take over" in second.log
    assert firsts < plugin_sockets()
    seconds = plugin_sockets() - others - firsts
    assert len(seconds) == 2, "its DRA endpoint and registration"
    rig.run(namespace, rig.pod("limit-beside", "device-plugin", hold(FOREVER)))
    namespace.apply(rig.pod("claim-beside", "dra", hold(FOREVER)))
    # The kubelet writes this just before it calls the agent that registered last.
    noted = cluster.node.path("/var/lib/kubelet/dra_manager_state")
    namespace.wait_for("the kubelet to ask for the claim", lambda: "claim-beside" in noted.read_text())

    getattr(first, ending)()

    rig.run(namespace, rig.pod("claim-after", "dra", hold(FOREVER)))
    namespace.wait_phase("claim-beside", "Running")
    events = [event for pod in namespace.pods() for event in namespace.events(pod)]
    assert not [event for event in events if event.startswith("FailedPrepare")]
    second.wait_ready()
    assert seconds < plugin_sockets()
    assert {path.rpartition("/")[2] for path in firsts & plugin_sockets()} == {"devlet.sock"}, "made anew at one path"
    assert {each["metadata"]["uid"] for each in cluster.slices(rig.driver)} == slices
    assert (len(rig.noted("prepare")), rig.noted("release")) == (5, [])

    namespace.delete(*APIS)
    namespace.wait_for(
        "the second to release what the first prepared",
        lambda: {line.device for line in rig.noted("released")} == set(held.values()),
    )
    assert rig.run(namespace, rig.pod("limit-after", "device-plugin", hold(FOREVER))) in held.values()
    assert "Traceback" not in first.log + second.log


@pytest.mark.matrix
def test_second_agent_waits_to_register_where_the_kubelet_takes_only_one(cluster, namespace, make_rig, plugin_sockets):
    if cluster.minor >= 33:
        pytest.skip("this kubelet takes two registrations for a driver")
    rig = make_rig(4)
    first = rig.start_agent()
    sockets = plugin_sockets()
    second = rig.start_agent()
    assert plugin_sockets() == sockets
    held = {rig.run(namespace, rig.pod(api, api, hold(FOREVER))) for api in APIS}

    assert first.terminate() == 0

    namespace.wait_for("the second to register", lambda: "registered for DRA" in second.log)
    second.wait_ready()
    later = {rig.run(namespace, rig.pod(f"{api}-after", api, hold(FOREVER))) for api in APIS}
    assert len(held | later) == 4
    namespace.delete(*APIS)
    namespace.wait_for("the releases", lambda: {line.device for line in rig.noted("released")} == held)
    assert "Traceback" not in first.log + second.log


SLOW_TO_START = """
import asyncio, pathlib
import devlet

class Cards(devlet.Driver):
    async def discover(self):
        while pathlib.Path(__file__).with_name("hold").exists():
            await asyncio.sleep(0.05)
        return [devlet.Device(f"card-{n}", "card") for n in range(4)]
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_pods_with_limits_wait_while_neither_agent_serves(cluster, namespace, driver, config, tmp_path):
    (tmp_path / "cards.py").write_text(SLOW_TO_START)
    file, card = config({"type": f"{tmp_path}/cards.py:Cards", "name": driver}), f"{driver}/card"
    first, second = cluster.start_agent("--config", file), cluster.start_agent("--config", file)
    cluster.wait_allocatable(card, 4)
    earlier, pods = gaps(cluster.node), ["a", "b", "c"]
    (tmp_path / "hold").touch()

    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(first.terminate)
        namespace.wait_for("the second to get the lock", lambda: "taking over" in second.log)
        namespace.apply(*(harness.pod(name, limits={card: 1}, nodeName=cluster.node.name) for name in pods))
        log = cluster.node.logs / "kubelet.log"
        namespace.wait_for("the kubelet to admit a pod", lambda: f'["{namespace.name}/a"]' in log.read_text())
        (tmp_path / "hold").unlink()
    assert stopping.result() == 0

    for name in pods:
        namespace.wait_phase(name, "Running")
    assert gaps(cluster.node) == earlier
    second.terminate()
    cluster.wait_allocatable(card, 0)


@pytest.mark.slow
@pytest.mark.matrix
def test_devices_turn_unhealthy_if_the_second_agent_never_serves(cluster, driver, config, tmp_path):
    (tmp_path / "cards.py").write_text(SLOW_TO_START)
    file = config({"type": f"{tmp_path}/cards.py:Cards", "name": driver})
    first, _ = cluster.start_agent("--config", file), cluster.start_agent("--config", file)
    cluster.wait_allocatable(f"{driver}/card", 4)
    (tmp_path / "hold").touch()

    assert first.terminate() == 0

    cluster.wait_allocatable(f"{driver}/card", 0)


def test_second_agent_that_gives_up_leaves_the_first_serving(namespace, make_rig, plugin_sockets):
    rig = make_rig(2)
    rig.start_agent()
    sockets = plugin_sockets()
    second = rig.start_agent()

    assert second.terminate() == 0

    assert plugin_sockets() == sockets
    assert {rig.run(namespace, rig.pod(api, api, hold(FOREVER))) for api in APIS} == {"lock-0", "lock-1"}
