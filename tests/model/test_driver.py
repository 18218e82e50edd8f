import pytest

import devlet
from devlet.config import entry_for
from devlet.model.driver import DriverTraits


class Base(devlet.Driver):
    name = "base.example.com"

    def discover(self):
        return []


def test_traits_count_inherited_hooks_and_need_nri_only_under_dra():
    class Joins(Base):
        async def detach(self, allocation, sandbox):
            pass

    traits = DriverTraits.of(Joins)

    assert traits.hooks == {"discover", "detach"}
    assert traits.needs_nri(traits.apis_for("dra"))
    assert not traits.needs_nri(traits.apis_for("device-plugin"))
    assert not DriverTraits.of(Base).needs_nri(traits.apis)


@pytest.mark.parametrize("hook", ["release", "attach"])
async def test_hook_that_only_the_instance_has_is_refused_and_not_ignored(node, hook):
    class Assigns(Base):
        def __init__(self):
            setattr(self, hook, print)

    running = await node.start_agent(entry_for(Assigns), wait=False)

    await node.until(lambda: any("Assigns" in problem and hook in problem for problem in running.agent.unready()))
