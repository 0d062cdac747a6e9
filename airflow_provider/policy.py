"""Cluster policies. Airflow loads this before it is itself ready, so the imports are late."""

from collections.abc import Generator
from typing import Any

from airflow.policies import hookimpl


@hookimpl(trylast=True)  # type: ignore[untyped-decorator]
def task_policy(task: Any) -> None:
    """After the user's own policies, whose changes it must see."""
    from airflow_provider.parsing import prepare

    prepare(task)


@hookimpl(wrapper=True)  # type: ignore[untyped-decorator]
def pod_mutation_hook(pod: Any) -> Generator[None, Any, Any]:
    """Around the user's own hooks, so that what they set can be told apart, and kept."""
    from airflow_provider import pods, worker_pods
    from airflow_provider.safety import harmless

    before = None
    with harmless("pods are launched as declared"):
        before = pods.figures(pod)
    results = yield
    with harmless("pods are launched as declared"):
        pods.note_policies(pod, before)
        worker_pods.size(pod)
    return results
