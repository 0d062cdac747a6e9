"""What we rely on in Airflow beyond its public interface. The tests hold Airflow to each."""

from typing import Any


def runs_here(task_instance: Any) -> bool:
    """Listeners also fire in the scheduler and the API server, with a database row instead."""
    return type(task_instance).__name__ == "RuntimeTaskInstance"


def unrendered(task: Any, field: str) -> Any:
    """A field as the DAG's author wrote it. What runs is a copy, with its templates filled in."""
    original = task.dag.task_dict[task.task_id]
    if original.is_mapped:
        return original.partial_kwargs.get(field)
    return getattr(original, field, None)


def only_launches_a_pod(task: Any) -> bool:
    # By name, because the Kubernetes provider is slow to import and may be missing.
    return any(kind.__name__ == "KubernetesPodOperator" for kind in type(task).__mro__)
