"""Listing pod resources during an Allocate, just as another pod ends, makes the kubelet forget that call's slots."""

import pytest

from dev import harness

SLOW = """
import asyncio, pathlib, devlet

class Slow(devlet.Driver[None]):
    def discover(self):
        return [devlet.Device(id, "card", edits=devlet.Edits(env={"CARD": id})) for id in ("a", "b")]

    async def wait(self, hook, allocation):
        folder = pathlib.Path(__file__).parent
        (folder / f"{hook}-{allocation.devices[0].id}.began").touch()
        while (folder / f"{hook}-{allocation.devices[0].id}.held").exists():
            await asyncio.sleep(0.02)

    async def prepare(self, allocation):
        await self.wait("prepare", allocation)

    async def release(self, allocation):
        await self.wait("release", allocation)
"""


@pytest.mark.matrix
def test_next_pod_is_steered_away_from_the_forgotten_slot(cluster, namespace, driver, config, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    cluster.start_agent("--api=device-plugin", "--config", config({"type": f"{tmp_path}/slow.py:Slow", "name": driver}))
    cluster.wait_allocatable(f"{driver}/card", 2)

    def pod(name, **spec):
        return harness.pod(name, limits={f"{driver}/card": 1}, **spec)

    def wait_began(hook):
        namespace.wait_for(hook, (tmp_path / f"{hook}.began").exists)

    # Other things being equal, devlet prefers b. So that is the one to be forgotten.
    namespace.run(pod("filler"))
    script = "trap '' TERM; until [ -e /mark/prepare-b.began ]; do sleep 0.1; done"
    volumes = [{"name": "mark", "hostPath": {"path": str(tmp_path)}}]
    ending = pod("ending", script=script, volumes=volumes, terminationGracePeriodSeconds=60)
    ending["spec"]["containers"][0]["volumeMounts"] = [{"name": "mark", "mountPath": "/mark"}]
    (tmp_path / "prepare-b.began").unlink()
    namespace.run(ending)
    assert namespace.env("ending")["CARD"] == "a"
    namespace.delete("filler")
    wait_began("release-b")

    (tmp_path / "prepare-b.held").touch()
    (tmp_path / "release-a.held").touch()
    cluster.api.delete("Pod", "ending", namespace.name)
    namespace.wait_event("ending", "Killing")
    namespace.apply(pod("forgotten"))
    wait_began("release-a")  # devlet has listed pod resources since that pod ended, and the Allocate is still open
    namespace.apply(pod("next", nodeName=cluster.node.name))
    (tmp_path / "prepare-b.held").unlink()
    namespace.wait_event("forgotten", "Started")  # its status has to wait for the next pod's admission
    (tmp_path / "release-a.held").unlink()

    namespace.wait_phase("next", "Running")
    assert (namespace.env("forgotten")["CARD"], namespace.env("next")["CARD"]) == ("b", "a")
