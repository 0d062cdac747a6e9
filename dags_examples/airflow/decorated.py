"""The decorator names a task in history, and says what it asks for and what its input is."""

from airflow.sdk import dag, task

from trident_flows import trident_task


@dag(default_args={"owner": "analytics"})
def decorated():
    @task
    @trident_task(memory="2Gi", input_size=lambda rows: 8 * rows)
    def sort_numbers(rows: int) -> int:
        return sorted(range(rows), reverse=True)[0]

    sort_numbers.expand(rows=[100_000, 2_000_000])


decorated()
