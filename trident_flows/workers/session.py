"""One run's share of a machine: its budget, its plan, its workers and its records."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trident_flows.advisor.observation import close_idle_monitors
from trident_flows.advisor.run_advisor import RunAdvisor
from trident_flows.advisor.run_plan import Demand, Revision, RunPlan
from trident_flows.history.location import Location
from trident_flows.model.errors import InfeasiblePlanError, warn_once
from trident_flows.model.log import logger
from trident_flows.model.records import Alarm, Declaration, Launch, Run
from trident_flows.profiling.cgroup import own_cgroup
from trident_flows.profiling.monitor import Monitor
from trident_flows.settings import Mode
from trident_flows.workers.admission import Ticket
from trident_flows.workers.budget import Budget
from trident_flows.workers.dispatcher import Dispatcher
from trident_flows.workers.launcher import Launcher
from trident_flows.workers.ledger import Ledger, Tally

TICK_S = 0.2


@dataclass(frozen=True)
class Outcome:
    budget: Budget
    revisions: list[Revision]
    tasks: dict[str, Tally]
    most_running: dict[str, int]
    most_reserved_bytes: int
    alarms: list[Alarm]
    seconds: float


class Session:
    def __init__(
        self,
        launcher: Launcher,
        budget: Budget,
        store: Location,
        mode: Mode,
        match_limits: bool,
        identifiers: dict[str, Any],
        risk: float,
    ) -> None:
        """`identifiers` are the run's fields of an `Attempt`: origin, pipeline and run_id."""
        self.launcher, self.budget, self.mode = launcher, budget, mode
        self.match_limits, self.identifiers = match_limits, identifiers
        self.pool = budget.as_pool()
        self.advisor = RunAdvisor(store, budget.bounds(), risk)
        self.ledger = Ledger()
        self.plan = RunPlan(self.pool)
        self.dispatcher = Dispatcher(self.pool, lambda: self.plan.replicas)
        self.order = itertools.count()
        self.must_stop = threading.Event()
        # How to size each waiting ticket again, when its task's evidence changes.
        self.resizers: dict[Ticket, Callable[[], None]] = {}
        self._store = store
        self._lock = threading.Lock()
        self._monitor: Monitor | None = None
        self._explained_kills = 0
        self._started = time.time()
        self._is_closed = threading.Event()
        self._plan_lock = threading.Lock()
        try:
            self._plan_from_last_run()
        except Exception as error:
            warn_once("shape", f"the last run's shape could not be used: {error!r}")
        self._ticker = threading.Thread(target=self._tick, name="trident-planner", daemon=True)
        self._ticker.start()

    def monitor(self) -> Monitor | None:
        with self._lock:
            if self._monitor and self._monitor.is_alive():
                return self._monitor
            try:
                if self._monitor:
                    self._monitor.close()
                self._monitor = Monitor(self._store, self.budget.memory_bytes)
            except OSError as error:
                self._monitor = None
                warn_once("monitor", f"overruns cannot be stopped without the monitor: {error}")
            return self._monitor

    def claim_oom_kill(self, count_at_start: int) -> bool:
        """Whether the kernel has made an OOM kill since then that explains no other death."""
        with self._lock:
            explained = max(count_at_start, self._explained_kills)
            if (own_cgroup().oom_kills() or 0) <= explained:
                return False
            self._explained_kills = explained + 1
            return True

    def resize_waiting(self, task: str) -> None:
        with self.dispatcher.lock:
            for ticket in self.dispatcher.waiting:
                if ticket.task == task and ticket in self.resizers:
                    self.resizers[ticket]()

    def stop(self) -> None:
        """Interrupt what runs, and start nothing more."""
        self.must_stop.set()
        self.dispatcher.refuse(lambda ticket: True)

    def close(self, is_complete: bool) -> Outcome:
        """Only a complete run's shape is kept: half a run would mislead the next plan."""
        self._is_closed.set()
        self._ticker.join()
        self.launcher.close()
        if self._monitor:
            self._monitor.close()
        close_idle_monitors()
        ended, run = time.time(), None
        pipeline, run_id = self.identifiers.get("pipeline"), self.identifiers.get("run_id")
        if is_complete and pipeline and run_id:
            run = Run(run_id, pipeline, self._started, ended, self.ledger.shape())
        return Outcome(
            self.budget,
            self.plan.revisions,
            self.ledger.tasks,
            self.dispatcher.most_running,
            self.dispatcher.most_reserved_bytes,
            self.advisor.finish(run),
            ended - self._started,
        )

    def replan(self, arriving: Ticket | None = None) -> None:
        """Plan again if there is reason to. A ticket that the plan has no room for waits."""
        if arriving and self.plan.covers(arriving.task, self.ledger.tasks[arriving.task].open):
            return
        with self._plan_lock:
            with self.dispatcher.lock:
                tickets = [*self.dispatcher.waiting, *self.dispatcher.running]
                is_contended = bool(self.dispatcher.waiting)
            tickets += [arriving] if arriving else []
            tasks = dict.fromkeys(ticket.task for ticket in tickets)
            live = [self._demand([t for t in tickets if t.task == task]) for task in tasks]
            if reason := self.plan.outdated_by(live, is_contended):
                self._revise(live, reason)

    def _tick(self) -> None:
        while not self._is_closed.wait(TICK_S):
            self.replan()
            self.dispatcher.dispatch()  # Attempts grow and shrink between other events.

    def _demand(self, tickets: list[Ticket]) -> Demand:
        # The median, because each attempt is admitted by its own size anyway.
        need = sorted((t.need for t in tickets), key=lambda n: n.memory_bytes)[len(tickets) // 2]
        seconds = [ticket.duration.typical_s for ticket in tickets if ticket.duration]
        return Demand(
            tickets[0].task,
            max(1, self.ledger.tasks[tickets[0].task].open),
            need.memory_bytes,
            need.cpus,
            need.gpus,
            need.gpu_memory_bytes,
            statistics.fmean(seconds) if seconds else None,
        )

    def _plan_from_last_run(self) -> None:
        pipeline = self.identifiers.get("pipeline")
        last = self.advisor.last_run(pipeline or "")
        demands = []
        for stage in last.shape if last else ():
            declared, input_bytes = Declaration(**stage["declared"]), stage["input_bytes"]
            launch = Launch(declared, stage["fingerprint"], input_bytes, pipeline, at=self._started)
            size = self.advisor.recommend(launch)
            if self.mode is not Mode.APPLY:
                size = self.advisor.as_declared(declared)
            duration = self.advisor.duration(declared.task, input_bytes)
            demands.append(
                Demand(
                    declared.task,
                    stage["items"],
                    size.memory_bytes,
                    min(size.cpus, self.budget.cpus),
                    declared.gpus,
                    size.gpu_memory_bytes or 0,
                    duration.typical_s if duration else None,
                    tuple(stage["after"]),
                )
            )
        if demands:
            self._revise(demands, "the shape of the last run")

    def _revise(self, demands: list[Demand], reason: str) -> None:
        try:
            revision = self.plan.revise(demands, reason)
        except InfeasiblePlanError as error:
            logger.warning("Trident: the plan for %s is %s", reason, error)
        except Exception as error:
            warn_once("plan", f"planning failed, so tasks start in order as they fit: {error!r}")
        else:
            if revision.plan.method == "greedy":
                warn_once("greedy", revision.plan.notes[-1])
