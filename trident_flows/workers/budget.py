"""What a run may use in all."""

from collections.abc import Sequence
from dataclasses import dataclass

from trident_flows.model.errors import SettingError, warn_once
from trident_flows.model.records import Bounds
from trident_flows.model.units import MIB, format_memory, parse_cpus, parse_request
from trident_flows.planning.problem import Pool
from trident_flows.profiling import gpu
from trident_flows.profiling.cgroup import available_cpus, available_memory, own_cgroup
from trident_flows.task.scope import applied_grant

# Left out of a default budget for the warm templates, the monitor, and the flow's own growth.
HELPERS_BYTES = 256 * MIB


@dataclass(frozen=True)
class Budget:
    memory_bytes: int
    cpus: float
    devices: tuple[gpu.Device, ...]
    # With the machine's cores as the budget, a task that asks for more gets what there is.
    cpus_were_chosen: bool

    @property
    def _device_bytes(self) -> int | None:
        return min((device.memory_bytes or 0 for device in self.devices), default=0) or None

    def as_pool(self) -> Pool:
        return Pool("local", 1, self.cpus, self.memory_bytes, len(self.devices), self._device_bytes)

    def bounds(self) -> Bounds:
        """A task that declares nothing starts with one core's share, within reason."""
        share = min(
            max(self.memory_bytes / self.cpus, Bounds.default_bytes / 4), Bounds.default_bytes
        )
        default = int(min(share, self.memory_bytes)) // MIB * MIB
        return Bounds(self.memory_bytes, default, self._device_bytes)


@dataclass(frozen=True)
class BudgetRequest:
    """The user's words, checked. They are resolved only on the machine that runs the flow."""

    memory_bytes: int | None = None
    cpus: float | None = None
    gpus: int | tuple[str, ...] | None = None

    @staticmethod
    def parse(memory: object, cpus: object, gpus: object) -> "BudgetRequest":
        devices: int | tuple[str, ...] | None
        if gpus is None or (type(gpus) is int and gpus >= 0):
            devices = gpus
        elif isinstance(gpus, list | tuple) and len(set(map(str, gpus))) == len(gpus):
            devices = tuple(map(str, gpus))
        else:
            raise SettingError(f"gpus={gpus!r} must be a count, or a list of distinct device ids")
        return BudgetRequest(
            None if memory is None else parse_request(memory),
            None if cpus is None else parse_cpus(cpus),
            devices,
        )

    def resolve(self) -> Budget:
        grant = applied_grant()  # A subflow inside a task has that task's grant to spend.
        total = available_memory()
        memory = self.memory_bytes or _spare(grant.memory_bytes if grant else total)
        if memory > total:
            warn_once(
                "budget",
                f"the memory budget of {format_memory(memory)} is more than there is; using "
                f"{format_memory(_spare(total))}",
            )
            memory = _spare(total)
        cpus = self.cpus or (max(1.0, grant.cpus) if grant else available_cpus())
        return Budget(memory, cpus, tuple(self._devices()), self.cpus is not None)

    def _devices(self) -> Sequence[gpu.Device]:
        visible = gpu.visible_devices()
        if self.gpus is None:
            return visible
        if isinstance(self.gpus, tuple):
            size = min((device.memory_bytes or 0 for device in visible), default=0) or None
            return [gpu.Device(name, size) for name in self.gpus]
        # Without NVML there is no list to pick from, so the count is taken on trust.
        return visible[: self.gpus] if visible else [gpu.Device(str(i)) for i in range(self.gpus)]


def _spare(total: int) -> int:
    """What is left for tasks beside this process and, on a whole machine, the system."""
    import psutil

    own = psutil.Process().memory_info().rss
    system = 0 if own_cgroup().memory_limit() else total // 10
    return max(total - own - HELPERS_BYTES - system, total // 4) // MIB * MIB
