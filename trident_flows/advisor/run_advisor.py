"""The advisor as one running flow uses it: quick, thread-safe, and never failing."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from trident_flows.advisor.advisor import Advisor
from trident_flows.advisor.briefing import Evidence
from trident_flows.advisor.patience import unless_stalled
from trident_flows.advisor.recorder import recorder_for, warn_spooled
from trident_flows.history.location import Location
from trident_flows.model.errors import StoreError, warn_once
from trident_flows.model.records import (
    Alarm,
    Attempt,
    Bounds,
    Declaration,
    Launch,
    Recommendation,
    Run,
    Source,
    Status,
)
from trident_flows.sizing.duration import Duration, Timer
from trident_flows.sizing.policy import Policy
from trident_flows.sizing.resource import Resource
from trident_flows.sizing.track import WINDOW
from trident_flows.tuning.space import Tuned, Tuning

T = TypeVar("T")

# An attempt is sized when it becomes ready. Those still waiting are sized again after this many
# results, and at once after an OOM or an overrun.
BATCH = 50
# Of the tasks that ran outside any run and are not yet summarised, a launch waits for this many.
CATCH_UP_TASKS = 20


@dataclass
class _Task:
    evidence: Evidence
    timed: list[Attempt]
    attempts: list[Attempt]
    is_trying: bool = False
    rooms: dict[tuple[str | None, int], int] = field(default_factory=dict)
    finished: int = 0
    timer: Timer | None = None
    fingerprints: set[str | None] = field(default_factory=set)


class RunAdvisor:
    def __init__(
        self, location: Location, bounds: Callable[[Declaration], Bounds], risk: float
    ) -> None:
        self.bounds = bounds
        self.recorder = recorder_for(location)
        self._location, self._risk = location, risk
        self._lock = threading.RLock()
        self._tasks: dict[str, _Task] = {}
        self._advisor: Advisor | None = None
        self._is_down = False
        self._knows_others = False

    def recommend(self, launch: Launch, source: Source | None = None) -> Recommendation:
        with self._lock:
            try:
                return self._briefed(launch, source).recommend(launch, self.bounds(launch.declared))
            except Exception as error:
                task = launch.declared.task
                warn_once("sizing", f"sizing failed, so {task} runs as declared: {error!r}")
                return self.as_declared(launch.declared)

    def retry(self, launch: Launch, failed: Attempt, retry: int) -> tuple[Resource, int]:
        """What `failed` ran out of, and how much of it retry number `retry` gets."""
        resource = Resource.GPU_MEMORY if failed.ran_out_of_gpu_memory else Resource.MEMORY
        arguments = (
            launch,
            resource.failed_at(failed),
            retry,
            self.bounds(launch.declared),
            resource,
        )
        with self._lock:
            try:
                return resource, self._policy.retry(*arguments)
            except Exception as error:
                warn_once("sizing", f"sizing failed, so retries ignore history: {error!r}")
                return resource, Policy().retry(*arguments)

    def as_declared(self, declared: Declaration) -> Recommendation:
        return Policy().recommend(Launch(declared), self.bounds(declared))

    def duration(self, name: str, input_bytes: int | None) -> Duration | None:
        with self._lock:
            try:
                task = self._task(name)
                task.timer = task.timer or Timer(task.timed)
                return task.timer.expect(input_bytes)
            except Exception as error:
                warn_once("timing", f"the run time of {name} could not be predicted: {error!r}")
                return None

    def slowdown(self, name: str) -> tuple[tuple[float, float], ...]:
        with self._lock:
            try:
                task = self._task(name)
                task.timer = task.timer or Timer(task.timed)
                return task.timer.slowdown
            except Exception as error:
                warn_once("scaling", f"{name} is planned as if it scaled in a line: {error!r}")
                return ()

    def room_to_tune(self, launch: Launch, request: Tuning) -> int:
        with self._lock:
            try:
                task = self._task(launch.declared.task)
                # Many attempts wait at once, and most ask the same.
                key = launch.fingerprint, round(4 * math.log1p(launch.input_bytes or 0))
                if key not in task.rooms:
                    evidence = Evidence(launch.declared.task, task.attempts, [])
                    task.rooms[key] = evidence.tuned(request, launch).memory_bytes
                return task.rooms[key]
            except Exception:  # `tune` meets the same trouble, and warns.
                return request.memory_bytes

    def tune(self, launch: Launch, request: Tuning) -> Tuned:
        """One attempt of a task at a time tries something new."""
        with self._lock:
            try:
                task = self._task(launch.declared.task)
                evidence = Evidence(launch.declared.task, task.attempts, [])
                tuned = evidence.tuned(request, launch, may_try=not task.is_trying)
                task.is_trying |= tuned.is_trial
                return tuned
            except Exception as error:
                warn_once("tuning", f"{launch.declared.task} is not tuned: {error!r}")
                return request.unaided()

    def learn(self, attempt: Attempt) -> bool:
        """Take in a finished attempt. True if the task's waiting attempts should be sized again."""
        if attempt.status not in (Status.SUCCEEDED, Status.OOM):
            return False
        with self._lock:
            try:
                task = self._task(attempt.task)
                self._policy.observe(attempt)
            except Exception as error:
                warn_once("learning", f"an attempt of {attempt.task} was not learnt: {error!r}")
                return False
            task.timed = [*task.timed[1 - WINDOW :], attempt]
            task.attempts, task.is_trying = [*task.attempts[1 - WINDOW :], attempt], False
            task.rooms.clear()
            task.finished += 1
            is_batch = task.finished % BATCH == 0
            if task.finished <= 5 or is_batch:
                task.timer = None
            overran = (attempt.peak_memory_bytes or 0) > (attempt.granted_memory_bytes or 0)
            return is_batch or overran or attempt.status is Status.OOM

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

    @cached_property
    def _policy(self) -> Policy:
        return Policy(self._risk, self._ask(lambda advisor: advisor.briefing.model))

    def _briefed(self, launch: Launch, source: Source | None) -> Policy:
        task, policy = self._task(launch.declared.task), self._policy

        def meet_others(advisor: Advisor) -> None:
            advisor.check_drift(advisor.store.undigested(CATCH_UP_TASKS))
            advisor.briefing.tell_of_others(policy)

        if launch.fingerprint not in task.fingerprints:
            task.fingerprints.add(launch.fingerprint)
            if source and source.text:
                policy.read_code(source.fingerprint, source.text)
            self._ask(lambda advisor: advisor.briefing.tell_of_code(policy, launch))
        if not self._knows_others and policy.would_borrow(launch):
            self._knows_others = True
            self._ask(meet_others)
        return policy

    def _task(self, name: str) -> _Task:
        def load(advisor: Advisor) -> Evidence:
            advisor.check_drift([name])  # Nothing to do unless the last run could not.
            return Evidence.read(advisor.store, name)

        if name not in self._tasks:
            evidence = self._ask(load) or Evidence(name, [], [])
            self._tasks[name] = _Task(evidence, evidence.fresh("runtime"), evidence.attempts)
            evidence.tell(self._policy)
        return self._tasks[name]

    def _opened(self) -> Advisor:
        self._advisor = self._advisor or Advisor(self._location)
        return self._advisor

    def _ask(self, question: Callable[[Advisor], T]) -> T | None:
        with self._lock:
            if self._is_down:  # One timeout per run is enough.
                return None
            try:
                return unless_stalled(self._location, lambda: question(self._opened()))
            except StoreError as error:
                self._is_down = True
                warn_spooled(self._location, str(error))
            except Exception as error:
                warn_once("advisor", f"history could not be used: {error!r}")
            return None
