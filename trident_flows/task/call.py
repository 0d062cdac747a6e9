"""One call of a decorated function. A fault of ours costs a warning, never the call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

from trident_flows.advisor import hosts
from trident_flows.model.errors import SettingError, warn_once
from trident_flows.model.records import Attempt, Launch
from trident_flows.settings import Mode, resolve_mode, store_setting
from trident_flows.task import pod_report, scope
from trident_flows.task.spec import TaskSpec
from trident_flows.tuning.space import as_text

Measure = Callable[[tuple[Any, ...], dict[str, Any]], tuple[int | None, int | None]]


class Call:
    """Entering starts the attempt and leaving ends it. The task's code runs under `running`."""

    def __init__(
        self,
        spec: TaskSpec,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        measure: Measure | None = None,
    ) -> None:
        self._spec, self._measure = spec, measure or spec.measure_input
        self._arguments = (args, kwargs)
        self._scope = scope.Scope(spec.declared)
        self.items: int | None = None
        self.chunk_items: int | None = None
        # The end record, if the call had one of its own.
        self.attempt: Attempt | None = None

    def __enter__(self) -> Self:
        args, kwargs = self._arguments
        self._arguments = ((), {})
        try:
            self._start(args, kwargs)
        except SettingError:
            raise
        except Exception as error:
            self._warn(error)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.is_open = False
        if self._scope.observation and self._is_own:
            # Closing a generator early, or exiting with 0, is a way of finishing.
            clean = isinstance(error, GeneratorExit) or (
                isinstance(error, SystemExit) and not error.code
            )
            try:
                if self.chunk_items:
                    self._scope.observation.note(chunk_items=self.chunk_items)
                self._scope.observation.finish(None if clean else error, self.items)
                self.attempt = self._scope.observation.attempt
                pod_report.note_peak(self.attempt.peak_memory_bytes)
            except Exception as ours:
                self._warn(ours)

    def invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._spec.invoke(args, kwargs, self._scope.settings)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A generator enters this for each step, so that its consumer is not taken for it."""
        outer = scope.current.get()
        scope.current.set(self._scope)
        try:
            yield
        finally:
            # Not `reset`, which fails when a coroutine is closed from another context.
            scope.current.set(outer)

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_own = False
        mode = resolve_mode(self._spec.mode, Mode.ADVISE)
        if mode is Mode.OFF:
            return
        if (pod := pod_report.begin()) and (pod == self._spec.declared.task or not store_setting()):
            return  # The pod is the attempt, and its launcher records it.
        run = hosts.run_identifiers()
        self._scope.task_run_id = run.get("task_run_id")
        outer = scope.enclosing()
        self._scope.observation = outer.observation if outer else None
        same_task = outer and outer.declared.task == self._spec.declared.task
        if outer and same_task and outer.task_run_id == self._scope.task_run_id:
            self._scope.settings = outer.settings
            return  # Recursion, or the call that a worker was started for: one attempt.

        from trident_flows.advisor.observation import Observation
        from trident_flows.advisor.recorder import recorder_for
        from trident_flows.history.location import locate

        store = locate()
        recorder_for(store).record_source(self._spec.source())
        input_bytes, items = self._measure(args, kwargs)
        if request := self._spec.tuning(args, kwargs):
            from trident_flows.advisor.tuning import settings_within

            with self.running():
                grant = scope.current_grant()
            launch = Launch(self._spec.declared, self._spec.fingerprint(), input_bytes)
            self._scope.settings = settings_within(grant, store, launch, request)
        self._scope.observation = Observation(
            store,
            self._spec.declared,
            enclosing=self._scope.observation,
            inside_worker=scope.worker is not None,
            fingerprint=self._spec.fingerprint(),
            input_bytes=input_bytes,
            items=items,
            settings=as_text(self._scope.settings),
            **run,
        )
        self._is_own = True
        if mode is not Mode.OBSERVE:
            recorder_for(store).to_advise.add(self._spec.declared.task)

    def _warn(self, error: Exception) -> None:
        task = self._spec.declared.task
        warn_once(f"profile-{type(error).__name__}", f"{task} runs unmeasured: {error!r}")
