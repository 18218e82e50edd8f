"""`Driver`, the class that an author extends, with the interfaces that devlet supplies to it.

A driver says which devices exist and how to make them ready. The agent does everything that involves Kubernetes, and
calls the driver's methods, which are known as hooks. Each hook's docstring says when it runs and what it must ensure.
`DriverTraits` is devlet's own summary of which hooks and APIs a driver class has.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol

from devlet.model.allocation import DEVICE_PLUGIN, DRA, Allocation, Api, Params, Sandbox
from devlet.model.device import Device, Skipped
from devlet.model.edits import Edits, HostPath, Mount
from devlet.model.kube import Kube, Manifests

if TYPE_CHECKING:
    from subprocess import CompletedProcess

Found = Device | Skipped


class ClassOnly:
    """`Annotated[T, ClassOnly]` marks a parameter that a DeviceClass may set and a claim may not."""


class Host(Protocol):
    """The node, wherever its files are mounted for the agent."""

    @property
    def name(self) -> str:
        """The node's name in Kubernetes."""

    @property
    def directory(self) -> str:
        """The host path of a folder that is the driver's own and outlasts reboots. Open it through `path`."""

    def path(self, host_path: HostPath) -> Path:
        """Where the agent can open `host_path`. Never put the result in `Edits`: those take host paths."""

    def resolve(self, host_path: HostPath) -> str:
        """The host path that `host_path` leads to, with links followed as the host would."""

    def run(
        self,
        argv: Sequence[HostPath],
        input: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 30,
        check: bool = True,
    ) -> "CompletedProcess[str]":
        """Run a host program, with no shell, and kill it after `timeout` seconds.

        It blocks: from an async hook, call it through `asyncio.to_thread`.
        """


class AgentLink(Protocol):
    """The running agent, as one driver sees it. Safe to call from any thread."""

    def changed(self) -> None: ...

    def allocations(self) -> Sequence[Allocation[Any]]: ...

    def quarantine(self, device_id: str, reason: str) -> None: ...


class Driver(Generic[Params]):
    """Lists devices and makes them ready. Only `discover` is required, and every hook may be plain or async.

    A plain hook runs on a thread of its own and is never cancelled. An async one shares the agent's event loop,
    so it must not block. Hook calls that touch the same device run one at a time.
    """

    name: str
    """The DRA driver name, and the default domain of its Device Plugin resources. A config file may replace it."""
    apis: Sequence[Api] = (DEVICE_PLUGIN, DRA)
    watch_paths: Sequence[HostPath] = ()
    """Host folders whose changes run `discover` again. They need not exist, and are read again after each run."""
    watch_contents: Sequence[HostPath] = ()
    """Like `watch_paths`, but a write to a file in one of these folders counts as a change too."""
    watch_subsystems: Sequence[str] = ()
    """Kernel subsystems, such as "usb" or "block", whose uevents run `discover` again."""
    rescan_seconds: float = 30
    discover_before_use: bool = False
    """Run `discover` before each prepare and each PreStartContainer call. Set it if a stale path would do harm."""
    fixed_resources: Sequence[str] = ()
    """The resources that it always has, if it knows them. They are served even with no devices, as a count of 0."""
    share_policy: Literal["spread", "pack"] = "spread"
    """Whether the Device Plugin API gives out shares of the least used devices first, or of the most used."""
    evict_after_seconds: float | None = None
    """Evict the pods that hold a device that has had a fault, or been missing, for this long."""
    metadata_file: bool = False
    """Mount Kubernetes' standard file of device metadata into each container that has a claim."""
    prepare_before_binding: bool = False
    """Run `prepare` as soon as a claim is allocated, and have the scheduler wait for it. For one that takes minutes."""
    requires_allowed_namespaces: bool = False
    """Offer a resource only if the config's `allowedNamespaces` lists it. For devices that hold someone's data."""
    settings: Any = None
    """Annotate this with a dataclass to take config. Like `host`, it is set after `__init__`, before `start`."""
    host: Host
    kube: Kube | None = None
    """The API server, for async hooks. None without credentials."""
    programs: Mapping[str, Callable[[Any], object]] = MappingProxyType({})
    """Other programs by name, each a plain or async function of the driver, for `devlet run --program NAME`."""

    _devlet_link: AgentLink | None = None

    def discover(self) -> Iterable[Found] | AsyncIterable[Found] | Awaitable[Iterable[Found]]:
        """Yield the whole inventory, held devices included. If it raises, the last good inventory stays."""
        raise NotImplementedError

    def prepare(self, allocation: Allocation[Params]) -> Edits | Awaitable[Edits | None] | None:
        """Ready the devices, and return what the container gets beyond their own `edits`.

        It runs again after an error, a crash or a reboot, so it must be idempotent.
        """
        return None

    def release(self, allocation: Allocation[Params]) -> Awaitable[None] | None:
        """Undo `prepare`, which may have done all, part or none of its work. It is retried until it succeeds."""
        return None

    def attach(self, allocation: Allocation[Params], sandbox: Sandbox) -> Awaitable[None] | None:
        """Join a claim's devices to a pod's sandbox, after `prepare` and before the pod's containers start.

        It runs for each pod that shares the claim, and again after an error or a crash, so it must be idempotent.
        """
        return None

    def detach(self, allocation: Allocation[Params], sandbox: Sandbox) -> Awaitable[None] | None:
        """Undo `attach`, which may have done all, part or none of its work. It is retried, and precedes `release`."""
        return None

    def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> Iterable[Device] | Awaitable[Iterable[Device]]:
        """Advise which `count` devices a container should get, best first. `available` includes `required`.

        Only the Device Plugin API asks for this advice.
        """
        return ()

    def device_metrics(
        self, devices: Sequence[Device]
    ) -> Mapping[str, Mapping[str, float | None]] | Awaitable[Mapping[str, Mapping[str, float | None]]]:
        """Return numbers by name for each device by ID, such as `{"a": {"power_watts": 70}}`, within 3 s.

        It runs only when the agent is scraped, and may run beside any other hook.
        """
        return {}

    def start(self) -> Awaitable[None] | None:
        """Runs before every other hook, recovery included. It is retried until it succeeds."""
        return None

    def stop(self) -> Awaitable[None] | None:
        """Runs when the agent stops. Pods keep their devices, so release nothing here."""
        return None

    def monitor(self) -> Awaitable[None] | None:
        """Listen for hardware events and call `changed`. It is called again, with backoff, when it ends."""
        return None

    def manifests(self) -> Manifests:
        """What `devlet manifests` adds for this driver. It runs away from any node: use only `name` and `settings`."""
        return Manifests(mounts=[Mount("/dev", read_only=True), Mount("/sys", read_only=True)])

    def changed(self) -> None:
        """Run `discover` again, and retry the hooks that are waiting. Safe to call from any thread."""
        if self._devlet_link is not None:
            self._devlet_link.changed()

    def quarantine(self, id: str, reason: str) -> None:
        """Give the device to no new holder until `devlet clear` or a reboot. It is on disk when this returns."""
        if self._devlet_link is not None:
            self._devlet_link.quarantine(id, reason)

    @property
    def has_agent(self) -> bool:
        """False under commands such as `devlet devices`, which may run beside the agent and must change nothing."""
        return self._devlet_link is not None

    @property
    def allocations(self) -> Sequence[Allocation[Params]]:
        """The allocations that hold devices now, except those that are being released."""
        return () if self._devlet_link is None else self._devlet_link.allocations()


HOOKS = ("discover", "prepare", "release", "attach", "detach", "prefer", "start", "stop", "monitor", "device_metrics")


@dataclass(frozen=True)
class DriverTraits:
    """What a driver can do, and what it therefore needs. Everything in devlet asks this value, and not the driver.

    It is worked out from the driver's class, so the agent and the commands that run away from a node agree on it.
    """

    hooks: frozenset[str]
    """The hooks that the class defines."""
    apis: tuple[Api, ...]
    """The APIs that the class can serve. A config entry may choose fewer."""

    @classmethod
    def of(cls, driver: type[Driver[Any]]) -> "DriverTraits":
        hooks = (name for name in HOOKS if getattr(driver, name) is not getattr(Driver, name))
        return cls(frozenset(hooks), tuple(dict.fromkeys(driver.apis)))

    @property
    def attaches(self) -> bool:
        """True if the driver has a hook that runs in pods' sandboxes."""
        return not self.hooks.isdisjoint({"attach", "detach"})

    @property
    def needs_restart_for_settings(self) -> bool:
        """True if a hook may have acted on the settings for good, so that they cannot be replaced while it runs."""
        return not self.hooks.isdisjoint({"start", "stop", "monitor"})

    def needs_nri(self, served: Collection[Api]) -> bool:
        """The sandbox hooks run only for claims, and the container runtime announces sandboxes through NRI."""
        return self.attaches and DRA in served

    def apis_for(self, choice: str) -> tuple[Api, ...]:
        """The APIs that are served when the config or the command line says `choice`: an API's name, or "both"."""
        return tuple(api for api in self.apis if choice in (api, "both"))
