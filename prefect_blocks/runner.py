"""`TridentTaskRunner`: its settings, and its life within a flow run."""

import os
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from prefect.context import FlowRunContext
from prefect.futures import PrefectConcurrentFuture, PrefectFuture
from prefect.settings import get_current_settings
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner
from prefect.tasks import Task

from trident_flows.history.location import locate
from trident_flows.model.errors import SettingError, warn_once
from trident_flows.settings import Mode, resolve_mode, resolve_risk, stores_source
from trident_flows.workers.budget import BudgetRequest
from trident_flows.workers.launcher import Launcher

if TYPE_CHECKING:
    from prefect_blocks.flow_run import FlowRun


class TridentTaskRunner(TaskRunner[PrefectConcurrentFuture[Any]]):
    """Runs each attempt of a submitted task in its own process, sized from history.

    Args:
        memory: The budget for all attempts together, such as "4Gi". By default, what the
            container or machine has to spare.
        cpus: Likewise for cores. It may be more than the machine has.
        gpus: How many devices to use, or their ids. By default, all that are visible.
        limits: With "keep", an attempt may outgrow its reservation while the budget and its
            `max_memory` are safe. With "match", it is stopped at its reservation.
        mode: "apply" uses learnt sizes. "advise" and "observe" keep the declared ones, and "off"
            runs tasks on plain threads. By default `TRIDENT_MODE`, else "apply".
        risk: The share of attempts that may hit OOM. By default `TRIDENT_RISK`, else 0.03.

    Raises:
        SettingError: An argument is wrong.
    """

    def __init__(
        self,
        memory: str | int | None = None,
        cpus: str | float | None = None,
        *,
        gpus: int | Sequence[str | int] | None = None,
        limits: Literal["keep", "match"] = "keep",
        mode: str | None = None,
        risk: float | str | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if limits not in ("keep", "match"):
            raise SettingError(f"limits={limits!r} must be 'keep' or 'match'")
        resolve_mode(mode, Mode.APPLY)
        resolve_risk(risk)
        stores_source()
        self._budget = BudgetRequest.parse(memory, cpus, gpus)
        self._arguments: dict[str, Any] = {
            "memory": memory,
            "cpus": cpus,
            "gpus": gpus,
            "limits": limits,
            "mode": mode,
            "risk": risk,
        }
        self._lock = threading.Lock()
        self._launcher: Launcher | None = None
        self._threads: ThreadPoolTaskRunner[Any] | None = None
        self._run: FlowRun | None = None

    def duplicate(self) -> Self:
        return type(self)(**self._arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TridentTaskRunner) and self._arguments == other._arguments

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        TridentTaskRunner.__init__(self, **arguments)

    def __enter__(self) -> Self:
        self._mode = resolve_mode(self._arguments["mode"], Mode.APPLY)
        if not hasattr(os, "fork"):
            warn_once("no-fork", "this system cannot fork, so tasks run unsized on threads")
            self._mode = Mode.OFF
        if self._mode is not Mode.OFF:
            self._store = locate()
        super().__enter__()
        if self._mode is Mode.OFF:
            self._threads = ThreadPoolTaskRunner().__enter__()
        else:
            settings = get_current_settings().to_environment_variables(exclude_unset=True)
            self._launcher = Launcher("prefect_blocks.in_worker", settings)
            self._launcher.warm_up()
        return self

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        try:
            if self._threads:
                self._threads.__exit__(exc_type, exc_value, traceback)
            if self._run:
                self._run.finish(exc_value)
        finally:
            if self._launcher:
                self._launcher.close()
            self._launcher = self._threads = self._run = None
            super().__exit__(exc_type, exc_value, traceback)

    def submit(
        self,
        task: "Task[Any, Any]",
        parameters: dict[str, Any],
        wait_for: Iterable[PrefectFuture[Any]] | None = None,
        dependencies: dict[str, set[Any]] | None = None,
    ) -> PrefectConcurrentFuture[Any]:
        if self._threads:
            return self._threads.submit(task, parameters, wait_for, dependencies)
        if self._launcher is None:
            raise RuntimeError("Task runner is not started")
        with self._lock:
            # Not in __enter__, because Prefect enters the runner before the run's context.
            if self._run is None:
                # Imported late, so that workers load neither NumPy nor SQLAlchemy.
                from prefect_blocks.flow_run import FlowRun

                match_limits = self._arguments["limits"] == "match"
                budget = self._budget.resolve()
                self._run = FlowRun(
                    self._launcher,
                    budget,
                    self._store,
                    self._mode,
                    match_limits,
                    resolve_risk(self._arguments["risk"]),
                )
        return self._run.submit(task, parameters, wait_for, dependencies)

    def cancel_all(self) -> None:
        """Interrupt running tasks and cancel waiting ones."""
        context = FlowRunContext.get()
        # Prefect calls this on the flow's runner, not on the duplicate that does the work.
        active = context.task_runner if context and not self._started else self
        if isinstance(active, TridentTaskRunner) and active == self:
            if active._threads:
                active._threads.cancel_all()
            if active._run:
                active._run.session.stop()
