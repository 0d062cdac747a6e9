"""The advisor as a long-lived launcher uses it: it reads each task once, then only what is new."""

import time
from dataclasses import dataclass, field, replace

from trident_flows.advisor import upkeep
from trident_flows.advisor.briefing import Briefing, Evidence
from trident_flows.advisor.question import Answer, Question
from trident_flows.history import spool
from trident_flows.history.store import Store
from trident_flows.model.records import PINNED, Attempt, Heartbeat, Launch, Status
from trident_flows.model.units import format_memory
from trident_flows.profiling.inputs import infer_from_afar
from trident_flows.sizing.duration import Timer
from trident_flows.sizing.policy import Policy
from trident_flows.sizing.resource import Resource

MOST_TASKS = 2000
# A task's records may arrive this much out of order. Later ones wait for its next full reading.
DISORDER_S = 10.0
REREAD_S = 60.0
# How long a spool's other reader is waited for: it may be delivering the latest results.
SPOOL_WAIT_S = 0.3
LAST_TRY_S = 7 * 86400.0


@dataclass
class _Task:
    read_at: float
    timer: Timer
    newest: float = float("-inf")
    # The attempts that a reading of what is new would meet again.
    seen: dict[str, float] = field(default_factory=dict)
    most_bytes: int = 0
    is_wanted: bool = False


class Sizer:
    """Not thread-safe. Any method may raise `StoreError`."""

    def __init__(self, store: Store, risk: float) -> None:
        self._store = store
        self._briefing, self._briefed_at = Briefing(store), time.monotonic()
        self._policy = Policy(risk, self._briefing.model)
        self._tasks: dict[str, _Task] = {}
        self._unread: list[str] | None = None
        self._knows_others = False

    def answer(self, questions: list[Question]) -> list[Answer]:
        if spool.has_backlog(self._store.location):
            self._store.drain(SPOOL_WAIT_S)
            self._hurry_last_tries([question for question in questions if question.retry_of])
        for name in {question.launch.declared.task for question in questions}:
            self._catch_up(name)
        self._policy.pins = self._store.choices.pins()
        # Most indexes of a mapped task ask the same.
        first_tries: dict[Launch, tuple[Question, Answer]] = {}
        answers = []
        for question in map(_measured, questions):
            known = first_tries.get(question.launch)
            if known is None or known[0] != question:
                known = first_tries[question.launch] = question, self._answer(question)
            answers.append(known[1])
        return answers

    def read_ahead(self) -> bool:
        """Read one task that has not been asked about. False when there is none left."""
        if self._unread is None:
            self._unread = self._store.task_names()[:MOST_TASKS]
        while self._unread and len(self._tasks) < MOST_TASKS:
            if (name := self._unread.pop()) not in self._tasks:
                self._read(name)
                return True
        return False

    def tidy(self) -> list[str]:
        """A little of the work that no launch should wait for. Returns tasks to check for drift."""
        if spool.has_backlog(self._store.location):
            self._store.drain(0)
        now = time.monotonic()
        if now > self._briefed_at + REREAD_S:
            upkeep.close_dead_attempts(self._store)
            self._briefing, self._briefed_at = Briefing(self._store), now
            self._policy.use(self._briefing.model)
            self._knows_others = False
            for name in self._tasks.keys() - self._store.task_names():  # It may be forgotten.
                self._policy.forget(name)
                del self._tasks[name]
            return [pending.task for pending in self._store.unchecked(self._tasks)]
        for name, task in self._tasks.items():
            if task.is_wanted and now > task.read_at + REREAD_S:
                self._read(name)
                break
        return []

    def _answer(self, question: Question) -> Answer:
        launch, policy = question.launch, self._policy
        task = self._tasks[launch.declared.task]
        if question.source and question.source.text:
            policy.read_code(question.source.fingerprint, question.source.text)
        if policy.would_borrow(launch):
            self._briefing.tell_of_code(policy, launch)
            if not self._knows_others:
                self._briefing.tell_of_others(policy)
                self._knows_others = True
        advice = policy.recommend(launch, question.bounds)
        is_own = advice.is_own
        is_own |= any(step.name == "floor" for step in advice.steps) and task.most_bytes > 0
        is_lowered = question.is_cautious and advice.memory_bytes < (
            launch.declared.memory_bytes or 0
        )
        is_borrowed = not is_own and advice.basis not in ("declared", "default")
        if is_borrowed and (is_lowered or question.is_last_try):
            advice = question.as_declared("it has no history of its own").advice
        duration = task.timer.expect(launch.input_bytes)
        answer = Answer(
            advice,
            launch.input_bytes,
            is_own,
            policy.knows_cpus(launch),
            max(task.most_bytes, advice.memory_bytes * (advice.basis == PINNED)),
            duration.typical_s if duration else None,
            slowdown=task.timer.slowdown if question.wants_slowdown else (),
        )
        if question.tuning:
            evidence = Evidence.read(self._store, launch.declared.task)
            answer = replace(answer, tuned=evidence.tuned(question.tuning, launch))
        return self._as_retry(question, answer) if question.retry_of else answer

    def _hurry_last_tries(self, retries: list[Question]) -> None:
        """A courier may hold the spool for seconds, and with it word that the last try ran out."""
        waiting: dict[str, list[Attempt | Heartbeat]] = {}
        wanted, task_runs = set(), {question.retry_of for question in retries}
        for entry in spool.peek(self._store.location) if retries else ():
            if isinstance(entry, Attempt | Heartbeat):
                waiting.setdefault(entry.id, []).append(entry)
            if isinstance(entry, Attempt) and entry.task_run_id in task_runs:
                wanted.add(entry.id)
        if waiting:
            wanted |= {last.id for last in map(self._last_try, retries) if last}
        # One attempt to a transaction, which cannot deadlock with the courier's.
        for key in wanted & waiting.keys():
            self._store.write(waiting[key])

    def _last_try(self, question: Question) -> Attempt | None:
        task, since = question.launch.declared.task, time.time() - LAST_TRY_S
        return self._store.last_try(task, question.retry_of or "", since)

    def _as_retry(self, question: Question, answer: Answer) -> Answer:
        launch, last = question.launch, self._last_try(question)
        # A kill leaves no end record, and word of its cause may come after the retry has begun.
        if last is None or last.status not in (Status.OOM, Status.RUNNING, Status.LOST):
            return answer.raised_to(question.last_size or 0, "the last try had more")
        if last.ran_out_of_gpu_memory:  # Its floor has raised the GPU memory already.
            return answer
        is_oom = last.status is Status.OOM
        failed = Resource.MEMORY.failed_at(last if is_oom else replace(last, error="MemoryError"))
        failed = max(failed, question.last_size or 0)
        # Not the place's ceiling: a last try that asks for a whole node may never get one.
        unbounded = replace(question.bounds, ceiling_bytes=None)
        retry = launch.declared.oom_retries if question.is_last_try else 0
        size = self._policy.retry(launch, failed, retry, unbounded)
        size = min(size, question.bounds.ceiling_bytes or size)
        how = "ran out of memory" if is_oom else "was killed, perhaps for memory,"
        answer = answer.raised_to(size, f"the last try {how} at {format_memory(failed)}")
        return replace(answer, most_bytes=max(answer.most_bytes, failed * is_oom))

    def _catch_up(self, name: str) -> None:
        if task := self._tasks.pop(name, None):
            self._tasks[name] = task  # Last in line to be forgotten.
            since, learnt = task.newest - DISORDER_S, [Status.SUCCEEDED, Status.OOM]
            found = self._store.finished(name, since=since, statuses=learnt, but=task.seen)
            for attempt in found:
                self._policy.observe(attempt)
            _note(task, found)
        else:
            self._read(name)
            if len(self._tasks) > MOST_TASKS:
                self._policy.forget(oldest := next(iter(self._tasks)))
                del self._tasks[oldest]
        self._tasks[name].is_wanted = True

    def _read(self, name: str) -> None:
        evidence = Evidence.read(self._store, name)
        self._policy.forget(name)
        evidence.tell(self._policy)
        self._tasks[name] = _Task(time.monotonic(), Timer(evidence.fresh("runtime")))
        _note(self._tasks[name], evidence.attempts)


def _note(task: _Task, attempts: list[Attempt]) -> None:
    for attempt in attempts:
        is_oom = Resource.MEMORY.ran_out(attempt)
        size = Resource.MEMORY.failed_at(attempt) if is_oom else Resource.MEMORY.peak(attempt)
        task.most_bytes = max(task.most_bytes, size or 0)
        # A record from a clock that runs ahead must not hide those that follow it.
        task.newest = max(task.newest, min(attempt.time, time.time()))
        task.seen[attempt.id] = attempt.time
    task.seen = {key: end for key, end in task.seen.items() if end >= task.newest - DISORDER_S}


def _measured(question: Question) -> Question:
    if question.arguments is None:
        return question
    size, known = infer_from_afar(question.arguments), question.launch.input_bytes or 0
    launch = replace(question.launch, input_bytes=None if size is None else size + known)
    return replace(question, launch=launch, arguments=None)
