"""The advisor as one running flow uses it: quick, thread-safe, and never failing."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from trident_flows.advisor.advisor import WINDOW, Advisor, Evidence
from trident_flows.advisor.recorder import recorder_for, warn_spooled
from trident_flows.history.location import Location
from trident_flows.model.errors import StoreError, warn_once
from trident_flows.model.records import (
    Alarm,
    Attempt,
    Bounds,
    Declaration,
    Recommendation,
    Run,
    Status,
)
from trident_flows.sizing.duration import Duration, Timer
from trident_flows.sizing.policy import Sizer

T = TypeVar("T")

# The first attempts of a run to finish are its smallest, so the run's own results lower sizes
# only in batches of this many. An OOM or an overrun raises them at once.
BATCH = 50


@dataclass
class _Task:
    evidence: Evidence
    # This run's attempts that `evidence` does not hold yet.
    recent: list[Attempt] = field(default_factory=list)
    sizers: dict[str | None, Sizer] = field(default_factory=dict)
    timer: Timer | None = None


class RunAdvisor:
    def __init__(self, location: Location, bounds: Bounds) -> None:
        self.bounds = bounds
        self.recorder = recorder_for(location)
        self._location = location
        self._lock = threading.RLock()
        self._tasks: dict[str, _Task] = {}
        self._advisor: Advisor | None = None
        self._is_down = False

    def recommend(
        self, declared: Declaration, fingerprint: str | None, input_bytes: int | None
    ) -> Recommendation:
        with self._lock:
            task = self._task(declared.task)
            try:
                if fingerprint not in task.sizers:
                    stale_before = task.evidence.stale_before()
                    task.sizers[fingerprint] = Sizer(
                        task.evidence.attempts, fingerprint, stale_before
                    )
                return task.sizers[fingerprint].recommend(declared, input_bytes, self.bounds)
            except Exception as error:
                warn_once(
                    "sizing", f"sizing failed, so {declared.task} runs as declared: {error!r}"
                )
                return self.as_declared(declared)

    def as_declared(self, declared: Declaration) -> Recommendation:
        return Sizer([], None).recommend(declared, None, self.bounds)

    def duration(self, name: str, input_bytes: int | None) -> Duration | None:
        with self._lock:
            task = self._task(name)
            try:
                task.timer = task.timer or Timer(task.evidence.fresh("runtime") + task.recent)
                return task.timer.expect(input_bytes)
            except Exception as error:
                warn_once("timing", f"the run time of {name} could not be predicted: {error!r}")
                return None

    def learn(self, attempt: Attempt) -> bool:
        """Take in a finished attempt. True if the task's sizes may have changed."""
        if attempt.status not in (Status.SUCCEEDED, Status.OOM):
            return False
        with self._lock:
            task = self._task(attempt.task)
            task.recent.append(attempt)
            if len(task.recent) <= 5:
                task.timer = None
            overran = (attempt.peak_memory_bytes or 0) > (attempt.granted_memory_bytes or 0)
            if len(task.recent) >= BATCH:
                news, rest = task.recent, []
            elif overran or attempt.status is Status.OOM:
                news, rest = task.recent[-1:], task.recent[:-1]
            else:
                return False
            attempts = sorted(task.evidence.attempts + news, key=lambda a: a.time)[-WINDOW:]
            self._tasks[attempt.task] = _Task(Evidence(attempts, task.evidence.alarms), rest)
            return True

    def last_run(self, pipeline: str) -> Run | None:
        runs = self._ask(lambda advisor: advisor.store.runs(pipeline, last=1))
        return runs[0] if runs else None

    def finish(self, run: Run | None) -> list[Alarm]:
        """Deliver the run's records and check them for drift. Returns the new alarms."""
        if run:
            self.recorder.record(run)

        def check(advisor: Advisor) -> list[Alarm]:
            self.recorder.journal.close()
            advisor.catch_up()
            found = [alarm for name in self._tasks for alarm in advisor.alarms(name)]
            return [a for a in found if a not in self._tasks[a.task].evidence.alarms]

        alarms = self._ask(check) or []
        if self._advisor:
            self._advisor.store.close()
        return alarms

    def _task(self, name: str) -> _Task:
        def load(advisor: Advisor) -> Evidence:
            advisor.check_drift([name])  # Nothing to do unless the last run could not.
            return advisor.evidence(name)

        if name not in self._tasks:
            self._tasks[name] = _Task(self._ask(load) or Evidence([], []))
        return self._tasks[name]

    def _ask(self, question: Callable[[Advisor], T]) -> T | None:
        with self._lock:
            if self._is_down:  # One timeout per run is enough.
                return None
            try:
                self._advisor = self._advisor or Advisor(self._location)
                return question(self._advisor)
            except StoreError as error:
                self._is_down = True
                warn_spooled(self._location, str(error))
            except Exception as error:
                warn_once("advisor", f"history could not be used: {error!r}")
            return None
