"""Profiles every task from inside its own process. Nothing here may fail a task."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from airflow.listeners import hookimpl

from airflow_provider import compat, config

if TYPE_CHECKING:
    from trident_flows.advisor.observation import Observation
    from trident_flows.model.records import Source
    from trident_flows.task.spec import TaskSpec

# The fields that hold the code of operators with no Python callable.
_CODE_FIELDS = ("bash_command", "sql")


class AirflowSkipException(Exception):
    """Recorded for a task that skipped itself. Its peak is not what the work needs."""


class Profiler:
    def __init__(self) -> None:
        self._open: Observation | None = None

    @hookimpl  # type: ignore[untyped-decorator]
    def on_task_instance_running(self, previous_state: Any, task_instance: Any) -> None:
        with _harmless():
            self._finish(None)  # Under dag.test(), tasks follow one another in one process.
            if compat.runs_here(task_instance) and _is_ours(task_instance):
                self._open = _observe(task_instance)

    @hookimpl  # type: ignore[untyped-decorator]
    def on_task_instance_success(self, previous_state: Any, task_instance: Any) -> None:
        self._finish(None)

    @hookimpl  # type: ignore[untyped-decorator]
    def on_task_instance_failed(self, previous_state: Any, task_instance: Any, error: Any) -> None:
        self._finish(error if isinstance(error, BaseException) else Exception())

    @hookimpl(optionalhook=True)  # type: ignore[untyped-decorator]
    def on_task_instance_skipped(self, previous_state: Any, task_instance: Any) -> None:
        self._finish(AirflowSkipException())

    @hookimpl  # type: ignore[untyped-decorator]
    def before_stopping(self, component: Any) -> None:
        """A task that defers or reschedules gets no other word, and this process's work is done."""
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        observation, self._open = self._open, None
        if observation:
            with _harmless():
                observation.finish(error)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from trident_flows.model.errors import warn_once

        warn_once("listener", f"this task runs unmeasured: {error!r}")


def _is_ours(instance: Any) -> bool:
    from trident_flows.settings import Mode, resolve_mode
    from trident_flows.task.spec import TaskSpec

    # The decorator records for itself, under its own name and declaration.
    is_decorated = TaskSpec.of(getattr(instance.task, "python_callable", None))
    return (
        config.is_selected(instance.dag_id, instance.task_id)
        and resolve_mode(None, Mode.OBSERVE) is not Mode.OFF
        and not (is_decorated or compat.only_launches_a_pod(instance.task))
    )


def _observe(instance: Any) -> "Observation":
    from trident_flows.advisor.hosts import airflow_identifiers
    from trident_flows.advisor.observation import Observation
    from trident_flows.advisor.recorder import recorder_for
    from trident_flows.history.location import locate
    from trident_flows.model.records import Declaration
    from trident_flows.task import scope
    from trident_flows.task.spec import TaskSpec

    task, store = instance.task, locate()
    declared = Declaration(config.task_name(instance.dag_id, instance.task_id))
    function = getattr(task, "python_callable", None)
    spec = TaskSpec(function, declared) if function else None
    source = _source(task, spec)
    recorder_for(store).record_source(source)
    arguments = tuple(getattr(task, "op_args", ())), dict(getattr(task, "op_kwargs", {}))
    input_bytes, items = spec.measure_input(*arguments) if spec else (None, None)
    observation = Observation(
        store,
        declared,
        enclosing=None,
        inside_worker=False,
        fingerprint=source.fingerprint if source else None,
        input_bytes=input_bytes,
        items=items,
        **airflow_identifiers(instance, task),
    )
    # Decorated helpers that the task calls are then part of its work, not rivals for its peak.
    scope.current.set(scope.Scope(declared, str(instance.id), observation))
    return observation


def _source(task: Any, spec: "TaskSpec | None") -> "Source | None":
    from trident_flows.profiling.fingerprint import source_from_text

    if spec:
        return spec.source()
    # As written: rendered, it differs from run to run and may hold a connection's password.
    texts = (compat.unrendered(task, field) for field in _CODE_FIELDS)
    return next((source_from_text(text) for text in texts if isinstance(text, str)), None)
