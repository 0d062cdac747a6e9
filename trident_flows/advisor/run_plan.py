"""Keeps a run's plan current: from the last run's shape at first, then from what is waiting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trident_flows.planning.planner import plan
from trident_flows.planning.problem import Option, Plan, Pool, Stage

# Real items differ in length, so they do not end in waves. Planning in slices models that.
SLICES = 20
ASSUMED_SECONDS = 1.0
# A smaller change in a task's size or speed is not worth a new plan.
CHANGE = 1.3


@dataclass(frozen=True)
class Demand:
    """A task's attempts in one run, and the size of a typical one."""

    task: str
    items: int
    memory_bytes: int
    cpus: float
    gpus: float = 0.0
    gpu_memory_bytes: int = 0
    seconds: float | None = None
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class Revision:
    reason: str
    demands: Mapping[str, Demand]
    plan: Plan


class RunPlan:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.revisions: list[Revision] = []
        self.replicas: dict[str, int] = {}
        self._demands: dict[str, Demand] = {}
        self._together: list[frozenset[str]] = []

    def revise(self, demands: Sequence[Demand], reason: str) -> Revision:
        """Plan these tasks anew. Those not named keep their replicas."""
        by_name = {demand.task: demand for demand in demands}
        self._demands |= by_name
        self._together = [each for each in self._together if not each & by_name.keys()]
        self._together.append(frozenset(by_name))  # Not tried again, even if this fails.
        solved = plan([self._stage(demand) for demand in demands], [self._pool])
        self._together[-1:] = [frozenset(overlap.stages) for overlap in solved.overlaps]
        if not any(demand.after for demand in demands):
            self._together.append(frozenset(by_name))
        self.replicas = self.replicas | {name: s.replicas for name, s in solved.stages.items()}
        self.revisions.append(Revision(reason, by_name, solved))
        return self.revisions[-1]

    def covers(self, task: str, items: int) -> bool:
        """False if the task is unplanned, or has few replicas only because it had few items."""
        known = self._demands.get(task)
        return known is not None and (
            items <= known.items or self.replicas.get(task, 0) < known.items
        )

    def outdated_by(self, live: Sequence[Demand], is_contended: bool) -> str | None:
        """What is new about the tasks now ready or running, if it calls for another plan."""
        for demand in live:
            known = self._demands.get(demand.task)
            if known is None:
                return f"{demand.task} is new"
            if demand.items > known.items:
                return f"{demand.task} has more items"
            if is_contended and _differs(known, demand):
                return f"{demand.task} changed size or speed"
        if is_contended and frozenset(demand.task for demand in live) not in self._together:
            return "other tasks overlap than planned"
        return None

    def _stage(self, demand: Demand) -> Stage:
        option = Option(
            (demand.seconds or ASSUMED_SECONDS) / SLICES,
            demand.cpus,
            demand.memory_bytes,
            demand.gpus,
            demand.gpu_memory_bytes,
        )
        options = {self._pool.name: option}
        return Stage(demand.task, options, demand.items * SLICES, demand.after, demand.items)


def _differs(known: Demand, now: Demand) -> bool:
    pairs = [
        (known.memory_bytes, now.memory_bytes),
        (known.cpus, now.cpus),
        (known.seconds or ASSUMED_SECONDS, now.seconds or ASSUMED_SECONDS),
    ]
    return any(abs(math.log(before / after)) > math.log(CHANGE) for before, after in pairs)
