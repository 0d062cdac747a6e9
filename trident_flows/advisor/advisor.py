"""Answers questions about tasks from an up-to-date store."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from trident_flows.advisor import upkeep
from trident_flows.drift.series import PEAK_MEMORY
from trident_flows.history.location import Location
from trident_flows.history.store import Store
from trident_flows.model.errors import TridentError
from trident_flows.model.records import Alarm, Attempt, Bounds, Declaration, Recommendation, Status
from trident_flows.sizing.policy import Sizer

# Sizing reads this many of a task's latest successes and OOMs, however long its history.
WINDOW = 1000


class UnknownTaskError(TridentError):
    pass


@dataclass(frozen=True)
class Evidence:
    """A task's latest successes and OOMs, oldest first, and its alarms."""

    attempts: list[Attempt]
    alarms: list[Alarm]

    def stale_before(self, metric: str = PEAK_MEMORY) -> float | None:
        return max((a.started for a in self.alarms if a.metric == metric), default=None)

    def fresh(self, metric: str = PEAK_MEMORY) -> list[Attempt]:
        start = self.stale_before(metric)
        return [attempt for attempt in self.attempts if start is None or attempt.time >= start]


@dataclass(frozen=True)
class Summary:
    declared: Declaration
    latest: Attempt
    evidence: Evidence
    recommendation: Recommendation

    @property
    def task(self) -> str:
        return self.declared.task

    @property
    def used_bytes(self) -> int | None:
        """The highest peak that still counts."""
        peaks = (a.peak_memory_bytes or 0 for a in self.evidence.fresh() if a.has_own_peak)
        return max(peaks, default=None)

    @property
    def ooms(self) -> int:
        return sum(attempt.status is Status.OOM for attempt in self.evidence.attempts)


class Advisor:
    """Opening one drains the spool. Any method may raise `StoreError`."""

    def __init__(self, location: Location) -> None:
        self.store = Store(location)
        try:
            self.catch_up()
        except BaseException:
            self.store.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    def catch_up(self) -> None:
        self.store.drain()
        upkeep.close_dead_attempts(self.store)

    def check_drift(self, tasks: Collection[str] | None = None) -> None:
        upkeep.check_drift(self.store, tasks)

    def alarms(self, task: str | None = None) -> list[Alarm]:
        self.check_drift(None if task is None else [task])
        return self.store.alarms(task)

    def evidence(self, task: str) -> Evidence:
        """As of the last check for drift."""
        attempts = self.store.finished(task, last=WINDOW, statuses=[Status.SUCCEEDED, Status.OOM])
        return Evidence(attempts, self.store.alarms(task))

    def summary(self, task: str, input_bytes: int | None = None) -> Summary:
        """The task as it was last declared and written, and the size of its next attempt."""
        last = self.store.finished(task, last=1) or list(self.store.attempts(task, last=1))
        if not last:
            raise UnknownTaskError(self.describe_unknown(task))
        self.check_drift([task])
        declared, evidence = last[0].declaration(), self.evidence(task)
        sizer = Sizer(evidence.attempts, last[0].fingerprint, evidence.stale_before())
        return Summary(
            declared, last[0], evidence, sizer.recommend(declared, input_bytes, Bounds())
        )

    def describe_unknown(self, task: str) -> str:
        close = difflib.get_close_matches(task, self.store.task_names(), n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        return f"no task named {task!r} in {self.store.location}{hint}"
