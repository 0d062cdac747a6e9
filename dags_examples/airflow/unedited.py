"""Knows nothing of Trident. With `[trident] profile = True`, its tasks are measured anyway."""

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import dag, task


@dag
def unedited():
    @task
    def count_words(text: str, copies: int) -> int:
        return len((text * copies).split())

    counts = count_words.partial(copies=2000).expand(text=["some words " * n for n in (50, 1000)])
    counts >> BashOperator(task_id="announce", bash_command="echo counted in {{ run_id }}")


unedited()
