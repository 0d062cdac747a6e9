"""One call of a task: sized, admitted, run in a worker, and retried larger after an OOM."""

import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trident_flows.advisor.recorder import start_record
from trident_flows.model.errors import InfeasiblePlanError, TaskKilledError, TaskOutOfMemoryError
from trident_flows.model.log import logger
from trident_flows.model.records import Attempt, Grant, Launch, Recommendation, Status
from trident_flows.model.units import MIB, format_memory
from trident_flows.planning.problem import Option, misfit
from trident_flows.profiling import proc
from trident_flows.profiling.board import Request, Sample
from trident_flows.profiling.cgroup import own_cgroup
from trident_flows.settings import Mode
from trident_flows.sizing.forecast import Level
from trident_flows.sizing.policy import ceiling_of
from trident_flows.sizing.resource import Resource
from trident_flows.task.spec import TaskSpec
from trident_flows.workers import log_relay, transport
from trident_flows.workers.admission import Ticket
from trident_flows.workers.channel import Payload
from trident_flows.workers.dispatcher import RunStoppedError
from trident_flows.workers.launcher import Listener, Worker
from trident_flows.workers.session import Session
from trident_flows.workers.stray_modules import find_strays
from trident_flows.workers.verdict import describe_death, judge
from trident_flows.workers.worker import Setup

# What a forked worker has copied of its template's pages by the time it runs a task.
_COPIED_BYTES = 16 * MIB


class JobTimeoutError(TimeoutError):
    pass


class Job:
    """Use it from one thread: `reserve` if you wish, `run` once per try, and always `release`."""

    def __init__(
        self,
        session: Session,
        spec: TaskSpec,
        libraries: tuple[str, ...],
        order: int,
        depth: int = 0,
    ) -> None:
        self._session, self._spec, self._libraries = session, spec, libraries
        self._order, self.depth = order, depth
        # Told of each OOM retry.
        self.notify: Callable[[str], None] = logger.warning
        self._declared = spec.declared
        modes = list(Mode)
        self._mode = min(session.mode, Mode((spec.mode or session.mode).lower()), key=modes.index)
        self._input: tuple[int | None, int | None] = (None, None)
        self._at_least = dict.fromkeys(Resource, 0)
        self._tries = 0
        self._advice: Recommendation | None = None
        self._basis = ""
        self.ticket: Ticket | None = None

    @property
    def has_started(self) -> bool:
        return self._tries > 0

    def measure_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._input = self._spec.measure_input(args, kwargs)

    def reserve(self) -> None:
        """Wait for this job's turn. Raises `InfeasiblePlanError` or `RunStoppedError`."""
        if self.ticket:
            return
        session = self._session
        ticket = Ticket(self._declared.task, self._order, self._need(), depth=self.depth)
        ticket.is_retry = self.has_started
        self._check_feasible(ticket.need)

        def resize() -> None:
            ticket.need = self._need()
            ticket.duration = session.advisor.duration(ticket.task, self._input[0])

        session.launcher.warm_up(self._libraries)
        session.replan(ticket)
        session.resizers[ticket] = resize
        try:
            resize()
            session.dispatcher.acquire(ticket)
        finally:
            del session.resizers[ticket]
        self.ticket = ticket

    def release(self) -> None:
        if ticket := self.ticket:
            self.ticket = None
            self._session.dispatcher.release(ticket)

    def count_child(self, ticket: Ticket, change: int) -> None:
        """Note that the attempt holding `ticket` submitted a task, or that one finished."""
        with self._session.dispatcher.lock:
            ticket.children += change
            self._session.dispatcher.dispatch()

    def run(
        self, call: Payload, listener: Listener, task_run_id: str, timeout_s: float | None = None
    ) -> Any:
        """The result of the pickled `call`, which is given the worker's channel."""
        retry = 0
        while True:
            self.reserve()
            try:
                attempt, worker, sample = self._attempt(
                    call, listener, task_run_id, timeout_s, retry
                )
            finally:
                self.release()
            if attempt.status is not Status.OOM:
                return self._deliver(attempt, worker, timeout_s)
            retry += 1
            what = describe_death(attempt, sample)
            if not (larger := self._grow(attempt, retry)):
                if worker.report and worker.report.error_type:
                    raise transport.load_error(worker.report.payload)
                raise TaskOutOfMemoryError(f"{what}; {self._why_no_retry()}")
            self.notify(f"{what}; retrying with {format_memory(larger)}")

    def _grow(self, failed: Attempt, retry: int) -> int | None:
        """The size of the retry, if there may be one."""
        resource, size = self._session.advisor.retry(self._launch(), failed, retry)
        # A task that has its devices to itself has had all that there is.
        had_all = resource is Resource.GPU_MEMORY and self._declared.gpus >= 1
        if retry > self._declared.oom_retries or had_all or size <= (resource.granted(failed) or 0):
            return None
        self._at_least[resource] = size
        return size

    def _launch(self) -> Launch:
        declared, session = self._declared, self._session
        tally = session.ledger.tasks.get(declared.task)
        return Launch(
            declared,
            self._spec.fingerprint(),
            self._input[0],
            session.identifiers.get("pipeline"),
            running=max(0, tally.open - 1) if tally else 0,
            at=time.time(),
        )

    def _need(self) -> Option:
        advisor, declared = self._session.advisor, self._declared
        self._advice = advisor.recommend(self._launch(), self._spec.source())
        size = self._advice if self._mode is Mode.APPLY else advisor.as_declared(declared)
        self._basis = size.basis
        return Option(
            1.0,
            min(size.cpus, self._session.budget.cpus),
            max(size.memory_bytes, self._at_least[Resource.MEMORY]),
            declared.gpus,
            max(size.gpu_memory_bytes or 0, self._at_least[Resource.GPU_MEMORY]),
        )

    def _check_feasible(self, need: Option) -> None:
        """A size from the task's own history is clamped to the budget; a declaration is not."""
        declared = self._declared
        is_guess = self._basis not in (Level.FINGERPRINT, Level.TASK)
        if is_guess or declared.oom_retries == 0:
            need = replace(
                need,
                memory_bytes=declared.memory_bytes or need.memory_bytes,
                gpu_memory_bytes=declared.gpu_memory_bytes or need.gpu_memory_bytes,
            )
        if is_guess and self._session.budget.cpus_were_chosen:
            need = replace(need, cpus=declared.cpus or need.cpus)
        if reason := misfit(need, self._session.pool):
            raise InfeasiblePlanError(
                f"infeasible: task {declared.task!r} cannot be launched: "
                f"{reason.replace('a node has', 'the budget is')}. Lower what it declares, or "
                "raise the runner's budget."
            )

    def _attempt(
        self,
        call: Payload,
        listener: Listener,
        task_run_id: str,
        timeout_s: float | None,
        retry: int,
    ) -> tuple[Attempt, Worker, Sample]:
        session, ticket = self._session, self.ticket
        assert ticket is not None
        monitor = session.monitor()
        try:
            worker = session.launcher.launch(self._libraries)
        except OSError as error:
            if session.must_stop.is_set():
                raise RunStoppedError("the run ended before the task could start") from None
            raise transport.NoWorkerError(f"no worker could be started ({error})") from error
        self._tries += 1
        grant, attempt = self._begin(ticket, task_run_id)
        kills = own_cgroup().oom_kills() or 0
        limit = attempt.memory_limit_bytes or 0
        request = Request(
            worker.pid,
            (proc.identity(worker.pid) or proc.Identity(0, 0, False)).birth,
            worker.inherited_bytes,
            grant.memory_bytes,
            # The budget is shared, and has its own rule.
            limit if limit < session.budget.memory_bytes or session.match_limits else 0,
            can_be_rerun=retry < self._declared.oom_retries,
        )
        watch = monitor.watch(attempt.id, request) if monitor else None
        ticket.started = time.monotonic()
        ticket.private_bytes = _COPIED_BYTES

        def must_stop() -> bool:
            ticket.used_bytes = watch.sample().current_bytes if watch else 0
            ticket.private_bytes = (
                max(0, ticket.used_bytes - worker.inherited_bytes) + _COPIED_BYTES
            )
            is_late = timeout_s is not None and time.monotonic() - ticket.started > timeout_s
            return is_late or session.must_stop.is_set()

        place = (dict(os.environ), sys.path, find_strays(), os.getcwd(), log_relay.current_levels())
        setup = Setup(self._declared, task_run_id, grant, *place)
        try:
            worker.run(setup, call, listener, must_stop)
        finally:
            worker.close()
            sample = watch.end() if watch else Sample()
        kernel_killed = worker.exit_code == -signal.SIGKILL and not sample.stopped
        attempt = judge(attempt, worker, sample, kernel_killed and session.claim_oom_kill(kills))
        self._end(attempt, after_oom=retry > 0)
        return attempt, worker, sample

    def _begin(self, ticket: Ticket, task_run_id: str) -> tuple[Grant, Attempt]:
        session, need = self._session, ticket.need
        devices = tuple(session.budget.devices[index].id for index in ticket.devices)
        grant = Grant(need.memory_bytes, need.cpus, devices, need.gpu_memory_bytes or None, True)
        ceiling = ceiling_of(self._declared, session.advisor.bounds)
        attempt = start_record(
            self._declared,
            fingerprint=self._spec.fingerprint(),
            task_run_id=task_run_id,
            try_number=self._tries,
            input_bytes=self._input[0],
            items=self._input[1],
            recommended_memory_bytes=self._advice.memory_bytes if self._advice else None,
            granted_memory_bytes=grant.memory_bytes,
            granted_cpus=grant.cpus,
            granted_gpu_memory_bytes=grant.gpu_memory_bytes,
            granted_devices=",".join(devices) or None,
            memory_limit_bytes=grant.memory_bytes if session.match_limits else ceiling,
            **session.identifiers,
        )
        if self._mode is not Mode.OFF:
            session.advisor.recorder.record_source(self._spec.source())
            session.advisor.recorder.record(attempt)
        return grant, attempt

    def _end(self, attempt: Attempt, after_oom: bool) -> None:
        session = self._session
        session.ledger.attempted(attempt, self._basis, after_oom)
        if self._mode is not Mode.OFF:
            session.advisor.recorder.record(attempt)
            if session.advisor.learn(attempt):
                session.resize_waiting(attempt.task)

    def _deliver(self, attempt: Attempt, worker: Worker, timeout_s: float | None) -> Any:
        if worker.was_interrupted and self._session.must_stop.is_set():
            raise RunStoppedError(f"the run ended while {attempt.task} was running")
        if worker.was_interrupted:
            raise JobTimeoutError(f"{attempt.task} was stopped after {timeout_s} second(s)")
        if worker.report is None:
            raise TaskKilledError(describe_death(attempt, Sample()))
        if worker.report.error_type:
            raise transport.load_error(worker.report.payload)
        return transport.unpack(worker.report.payload)

    def _why_no_retry(self) -> str:
        declared = self._declared
        ceiling = ceiling_of(declared, self._session.advisor.bounds) or 0
        name = "max_memory" if ceiling == declared.max_memory_bytes else "the runner's memory"
        if declared.oom_retries == 0:
            return "oom_retries=0 forbids a retry"
        return f"it may have no more than {format_memory(ceiling)}, so raise {name}"
