"""An ordinary flow, with nothing of Trident in it. Its memory follows `rows`."""

from prefect import flow


@flow(name="report")
def report(rows: int = 500_000) -> int:
    table = [f"row {number:>100}" for number in range(rows)]
    return sum(map(len, table))
