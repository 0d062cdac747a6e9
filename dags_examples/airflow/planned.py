"""The plan decides how many instances of `index` run at once within 2Gi."""

import time

from airflow.sdk import dag, task

from airflow_provider.operators import TridentPlanOperator


@dag
def planned():
    @task
    def list_shards():
        return [20, 40, 60, 80, 100, 120]  # In MiB.

    @task.trident(memory="2Gi", cpus=0.25, input_size=lambda shard: shard * 2**20)
    def index(shard):
        data = b"x" * shard * 2**20
        time.sleep(4)  # Stands for a slow service.
        return len(data)

    shards = list_shards()
    (
        shards
        >> TridentPlanOperator(task_id="plan", memory="2Gi", cpus=2)
        >> index.expand(shard=shards)
    )


planned()
