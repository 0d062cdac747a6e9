"""Turns a size into a container's requests and limits. A reservation is not a limit."""

import math
from dataclasses import dataclass, replace

from trident_flows.advisor.question import Answer
from trident_flows.model.records import NEAR_LIMIT, Declaration
from trident_flows.model.units import MIB, format_memory, round_up_mib

# Below this, a container takes very long to start on a busy node.
MIN_CPUS = 0.25
# A limit that we had to raise leaves this much room above the request.
RAISED_LIMIT = 1.5
# Where nobody has named a ceiling, a container may grow to this multiple of what was written.
DEFAULT_GROWTH = 4
GPU_RESOURCE = "nvidia.com/gpu"


@dataclass(frozen=True)
class Resources:
    memory_request: int | None = None
    memory_limit: int | None = None
    cpu_request: float | None = None
    cpu_limit: float | None = None

    @property
    def memory(self) -> int | None:
        """What is reserved. Kubernetes takes a lone limit for the request too."""
        return self.memory_request or self.memory_limit

    @property
    def cpus(self) -> float | None:
        return self.cpu_request or self.cpu_limit

    @property
    def is_guaranteed(self) -> bool:
        return (self.memory, self.cpus) == (self.memory_limit or 0, self.cpu_limit or 0)

    def declare(self, declared: Declaration) -> Declaration:
        """What the container is written to reserve outranks what its task declares."""
        memory, cpus = self.memory or declared.memory_bytes, self.cpus or declared.cpus
        return replace(declared, memory_bytes=memory, cpus=cpus)

    def ceiling(self, declared: Declaration, named: int | None) -> int | None:
        """It bounds our growth, and never cuts what the user wrote."""
        written = max(self.memory_limit or 0, self.memory or declared.memory_bytes or 0)
        most = named or (None if declared.max_memory_bytes else DEFAULT_GROWTH * written)
        return max(most, self.memory or 0) if most else None


def quantity(field: str, value: float) -> str:
    """A field of `Resources`, as Kubernetes spells it."""
    if field.startswith("cpu"):
        return f"{math.ceil(round(value * 1000, 6))}m"
    return str(value) if value % MIB else f"{value // MIB}Mi"


def fit(
    written: Resources,
    declared: Declaration,
    answer: Answer,
    match: bool,
    ceiling: int | None,
    may_raise: bool = True,
) -> tuple[Resources, list[str]]:
    """The container's new figures, and notes. With `match`, limits follow requests."""
    sized, notes = written, []
    if answer.is_informed:
        request, limit = answer.memory_bytes, written.memory_limit
        has_outgrown = may_raise and answer.most_bytes >= NEAR_LIMIT * (limit or 0)
        if limit and request > limit and has_outgrown:
            room = 1 if match or written.memory == limit else RAISED_LIMIT
            limit = max(request, min(round_up_mib(room * request), ceiling or 2**62))
            notes.append(f"it has outgrown its limit, which is raised to {format_memory(limit)}")
        elif limit and request > limit:
            request = limit
            notes.append(f"held to its limit of {format_memory(limit)}, which only an OOM raises")
        elif match and answer.is_own:
            limit = request
        if (request, limit) != (written.memory, written.memory_limit):
            sized = replace(sized, memory_request=request, memory_limit=limit)
    if cpus := (max(answer.advice.cpus, MIN_CPUS) if answer.knows_cpus else declared.cpus):
        cpus = min(cpus, declared.cpus or cpus)
        # A CPU limit that followed its request would slow the task, and so hide what it needs.
        if cpus != written.cpus and not (match and written.is_guaranteed):
            sized = replace(sized, cpu_request=cpus)
    if written.is_guaranteed and not sized.is_guaranteed:
        notes.append("warning: the pod loses its Guaranteed class; limits='match' would keep it")
    return sized, notes
