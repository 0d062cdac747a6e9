"""Answers questions about tasks from an up-to-date store."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from trident_flows.advisor import upkeep
from trident_flows.advisor.briefing import Briefing, Evidence
from trident_flows.history.location import Location
from trident_flows.history.retention import Pruned
from trident_flows.history.store import Store
from trident_flows.model.errors import TridentError, suggest
from trident_flows.model.progress import Progress, silent
from trident_flows.model.records import (
    PINNED,
    Alarm,
    Attempt,
    Bounds,
    Declaration,
    Recommendation,
    Status,
)
from trident_flows.model.units import round_up_mib
from trident_flows.settings import resolve_risk
from trident_flows.sizing.policy import Policy
from trident_flows.sizing.track import WINDOW


class UnknownTaskError(TridentError):
    pass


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
    def bytes_to_declare(self) -> int:
        """A fixed size is not retried larger, so it also covers a peak that is rare."""
        advice = self.recommendation
        if advice.basis == PINNED or advice.memory_bytes >= (self.used_bytes or 0):
            return advice.memory_bytes
        return round_up_mib(1.03 * (self.used_bytes or 0))

    @property
    def ooms(self) -> int:
        return sum(attempt.status is Status.OOM for attempt in self.evidence.attempts)


class Advisor:
    """Opening one drains the spool. Any method may raise `StoreError`."""

    def __init__(self, location: Location) -> None:
        self.store = Store(location)
        self.briefing = Briefing(self.store)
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

    def check_drift(
        self, tasks: Collection[str] | None = None, progress: Progress = silent
    ) -> None:
        upkeep.check_drift(self.store, tasks, progress)

    def alarms(self, task: str | None = None) -> list[Alarm]:
        self.check_drift(None if task is None else [task])
        return self.store.alarms(task)

    def summary(
        self,
        task: str,
        input_bytes: int | None = None,
        risk: float | None = None,
        others_to_check: Collection[str] | None = None,
    ) -> Summary:
        """The task as it was last declared and written, and the size of its next attempt.

        If it borrows, other tasks' digests are brought up to date first: by default, all.
        """
        last = self.store.finished(task, last=1) or list(self.store.attempts(task, last=1))
        if not last:
            raise UnknownTaskError(self.describe_unknown(task))
        self.check_drift([task])
        latest, evidence = last[0], Evidence.read(self.store, task)
        launch = replace(latest.launch(), input_bytes=input_bytes, at=time.time())
        policy = Policy(resolve_risk(risk), self.briefing.model)
        evidence.tell(policy)
        self.briefing.tell_of_code(policy, launch)
        if policy.would_borrow(launch):
            self.check_drift(others_to_check)
            self.briefing.tell_of_others(policy)
        return Summary(launch.declared, latest, evidence, policy.recommend(launch, Bounds()))

    def prune(self, older_than_days: float, dry_run: bool = False) -> Pruned:
        """No size changes. Drift is checked first, while the attempts are there to check."""
        self.check_drift()
        return self.store.prune(time.time() - 86400 * older_than_days, WINDOW, dry_run)

    def describe_unknown(self, task: str) -> str:
        known = self.store.task_names()
        # Under Airflow, a function's name is only the end of its task's.
        longer = [name for name in known if name.endswith(f".{task}")]
        hint = suggest(task, longer, cutoff=0) if longer else suggest(task, known, "")
        return f"no task named {task!r} in {self.store.location}{'; ' * bool(hint)}{hint}"

    def require(self, task: str) -> None:
        if not self.store.has_task(task):
            raise UnknownTaskError(self.describe_unknown(task))
