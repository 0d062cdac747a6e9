"""Each night: report drift, train, and prune."""

from airflow.sdk import dag, task

from airflow_provider.hooks import TridentHook
from airflow_provider.operators import TridentDriftCheckOperator


@dag(schedule="@daily", catchup=False, max_active_runs=1)
def trident_maintenance():
    @task
    def train() -> dict:
        return TridentHook().train()

    @task
    def prune() -> dict:
        return TridentHook().prune(days=90)

    TridentDriftCheckOperator(task_id="check_drift") >> train() >> prune()


trident_maintenance()
