"""The smallest right-sized flow. Run it twice, then run `trident status`."""

from prefect import flow, task

from prefect_blocks import TridentTaskRunner
from trident_flows import trident_task


@task
@trident_task(memory="2Gi")  # A guess, used until there is history.
def count_words(text: str) -> int:
    return len(text.split())


@flow(task_runner=TridentTaskRunner())
def words() -> int:
    return sum(count_words.map(["some words " * 200_000 * n for n in range(1, 7)]).result())


if __name__ == "__main__":
    print(words())
