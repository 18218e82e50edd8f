"""What the agents on this machine say of themselves."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

from devlet.agent.control import SOCKET_NAME, ask
from devlet.kube.api import Object
from devlet.model.doctor import Result, finding, not_checked, ok
from devlet.model.errors import Failure
from devlet.platform.files import names_in
from devlet.platform.root import HostRoot
from devlet.platform.tasks import in_thread
from devlet.plugins.dra.front import NO_DRA


async def local_agents(root: HostRoot, kubelet_dir: str) -> dict[str, Object]:
    """`devlet status` of each driver that answers."""
    plugins, found = root.path(f"{kubelet_dir}/plugins"), {}
    with contextlib.suppress(OSError):
        for name in sorted(names_in(plugins)):
            with contextlib.suppress(OSError, Failure):
                found[name] = await in_thread(partial(ask, plugins / name / SOCKET_NAME, command="status"))
    return found


def check_agents(names: list[str], agents: Mapping[str, Object], *, dra_absent: bool) -> Iterator[Result]:
    """An agent that is not running is no fault of the node: this may be the check before installing it."""
    if not names:
        yield not_checked("agent", "no agent answers here")
    for name in names:
        if name not in agents:
            yield not_checked("agent", f"no agent for {name} answers here")
            continue
        # Whether a cluster without DRA matters is for the check of DRA to say.
        problems = [each for each in agents[name]["problems"] if not (dra_absent and each == NO_DRA)]
        for problem in problems:
            yield finding("agent", f"{name}: {problem}", "fix the findings above first; the agent's log has the rest")
        if not problems:
            yield ok("agent", f"{name} is running, with {len(agents[name]['devices'])} devices")
