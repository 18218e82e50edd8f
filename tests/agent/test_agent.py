import subprocess
import sys

import pytest

import devlet
from devlet.model.errors import ConfigError
from tests.boards import NAME, ONE, RESOURCE, Boards, board


async def test_driver_that_cannot_start_is_named_retried_and_hides_no_other(node):
    class Broken(devlet.Driver):
        name = "broken.example.com"
        mended = False

        def start(self):
            if not self.mended:
                raise OSError("no SDK")

        def discover(self):
            return [board("b0")]

    running = await node.start_agent(Broken, Boards().entry(), wait=False)
    await node.until(lambda: node.healthy(RESOURCE))
    await node.run_pod(limits=ONE)
    await node.until(lambda: any(Broken.name in why and "no SDK" in why for why in running.agent.unready()))

    Broken.mended = True
    await node.until(lambda: node.healthy("broken.example.com/board"))


async def test_first_entry_that_fits_the_node_wins_its_name(make_node):
    node = await make_node(labels={"rack": "a"})
    whens = [{"names": ["ci-*"]}, {"labels": {"rack": "b"}}, {"names": ["node-?"], "labels": {"rack": "a"}}, {}]
    await node.start_agent(*(Boards([board(f"b{n}")]).entry(when=when) for n, when in enumerate(whens)))
    assert node.healthy(RESOURCE) == ["b2"]


@pytest.mark.parametrize(("api", "served"), [("dra", (False, True)), ("device-plugin", (True, False))])
async def test_api_option_wins_over_the_config(node, api, served):
    await node.start_agent(Boards().entry(api="both"), api=api)
    assert (bool(node.healthy(RESOURCE)), bool(node.published(NAME))) == served


async def test_dra_alone_without_credentials_is_a_config_error(node):
    with pytest.raises(ConfigError, match="--kubeconfig"):
        await node.start_agent(Boards().entry(), api="dra", kubeconfig=None)


def test_agent_loads_no_part_that_its_config_and_flags_do_not_use():
    script = "import sys, devlet.agent.agent, devlet.agent.monitoring.probes; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "devlet.plugins.deviceplugin.plugin" in loaded
    assert loaded.isdisjoint({"prometheus_client", "h11", "devlet.plugins.dra.plugin", "devlet.runtime.nri"})
