"""The API server: who is asking, and what they may read."""

from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import get_user
from airflow.models.dag import DagModel
from airflow.utils.session import create_session

__all__ = ["get_user", "reads_every_dag"]


def reads_every_dag(user: Any) -> bool:
    manager = get_auth_manager()
    if not manager.is_authorized_dag(
        method="GET", access_entity=DagAccessEntity.TASK_INSTANCE, user=user
    ):
        return False
    with create_session() as session:
        dag_ids = {dag_id for (dag_id,) in session.query(DagModel.dag_id)}
    return dag_ids <= set(manager.get_authorized_dag_ids(user=user, method="GET"))
