"""Sets up and inspects MIG on a fake GPU, as `nvidia-smi mig` would. mig.c describes the state files."""

from typing import NamedTuple

from dev.harness.fake_nvml import FakeGpu

A100 = {"name": "NVIDIA A100-SXM4-40GB", "memory": 40 << 30, "architecture": 7, "compute_major": 8}
"""Arguments for `FakeNvml.add_gpu`."""
# By profile ID, the memory slices and the compute slices. The A100 and the H100 have the same.
_SLICES = {19: (1, 1), 20: (1, 1), 15: (2, 1), 14: (2, 2), 9: (4, 3), 5: (4, 4), 0: (8, 7)}
_COMPUTE_SLICES = [1, 2, 3, 4, 7]


class Instance(NamedTuple):
    profile_id: int
    start: int
    compute_slices: tuple[int, ...]
    """One number for each of its MIG devices."""


class FakeMig:
    """Also lists the GPU in the kernel's table of MIG capabilities."""

    def __init__(self, gpu: FakeGpu, *, on: bool = False) -> None:
        self.gpu = gpu
        gpu.set(mig_mode=int(on))
        table = gpu.root / "proc/driver/nvidia-caps/mig-minors"
        table.parent.mkdir(parents=True, exist_ok=True)
        with table.open("a") as lines:
            for id in range(8):
                name = f"gpu{gpu.minor}/gi{id}"
                lines.write(f"{name}/access {self._capability(id)}\n")
                lines.writelines(f"{name}/ci{ci}/access {self._capability(id) + 1 + ci}\n" for ci in range(8))

    def _capability(self, id: int) -> int:
        return 3 + 135 * self.gpu.minor + 9 * id

    def nodes(self, id: int, compute_instance: int = 0) -> set[str]:
        """The capability nodes of a MIG device."""
        return {f"/dev/nvidia-caps/nvidia-cap{self._capability(id) + n}" for n in (0, 1 + compute_instance)}

    def uuid(self, id: int, compute_instance: int = 0) -> str:
        return f"MIG-{self.gpu.index:08x}-{id:04x}-5000-8000-{compute_instance:012x}"

    def _number(self, name: str, if_missing: int) -> int:
        file = self.gpu.state / name
        return int(file.read_text()) if file.exists() else if_missing

    @property
    def modes(self) -> tuple[bool, bool]:
        """Whether MIG mode is on now, and whether it will be after a reset."""
        now = self._number("mig_mode", 0)
        return bool(now), bool(self._number("mig_pending", now))

    @property
    def instances(self) -> dict[int, Instance]:
        """The GPU instances by ID."""
        found = {}
        for file in sorted(self.gpu.state.glob("gi?")):
            id, (profile_id, start, _) = int(file.name[2:]), map(int, file.read_text().split())
            parts = (_COMPUTE_SLICES[int(each.read_text())] for each in sorted(self.gpu.state.glob(f"ci{id}.?")))
            found[id] = Instance(profile_id, start, tuple(parts))
        return found

    def create(self, profile_id: int, start: int, compute_slices: tuple[int, ...] | None = None) -> int:
        """Make a GPU instance, by default with one MIG device that has all of it. Returns the instance's ID."""
        id, (size, whole) = min(set(range(1, 8)) - self.instances.keys()), _SLICES[profile_id]
        self.gpu.set(mig_mode=1, **{f"gi{id}": f"{profile_id} {start} {size}"})
        parts = (whole,) if compute_slices is None else compute_slices
        self.gpu.set(**{f"ci{id}.{ci}": _COMPUTE_SLICES.index(slices) for ci, slices in enumerate(parts)})
        return id

    def destroy(self, id: int) -> None:
        for file in [*self.gpu.state.glob(f"ci{id}.?"), self.gpu.state / f"gi{id}"]:
            file.unlink()

    def reboot(self) -> None:
        """Every instance is lost. Only an Ampere GPU remembers its mode."""
        for id in self.instances:
            self.destroy(id)
        remembers = self._number("architecture", 0) == A100["architecture"]
        self.gpu.set(mig_mode=int(remembers and self.modes[1]), mig_pending=None)

    def stop_at(self, step: int, *, kill: bool = False) -> None:
        """Stop the caller once, after `step` steps. Each change has one step before it takes effect, and one after.

        The caller gets SIGKILL, or hangs until `thaw` and then gets an error.
        """
        self.gpu.set(mig_kill=int(kill), mig_frozen=1, mig_steps=step)

    @property
    def has_stopped(self) -> bool:
        return self._number("mig_steps", 0) < 0

    def thaw(self) -> None:
        self.gpu.set(mig_frozen=None)
