"""Every use of Prefect's private names, in one place."""

from typing import Any
from uuid import UUID

from prefect._flow_run_suspension import raise_if_flow_run_suspension_requested
from prefect._internal.uuid7 import uuid7
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.worker import EventsWorker
from prefect.futures import PrefectConcurrentFuture
from prefect.transactions import BaseTransaction
from prefect.utilities.collections import visit_collection


def new_task_run_id() -> UUID:
    """Ordered by time, like Prefect's own."""
    return uuid7()


def raise_if_suspended() -> None:
    raise_if_flow_run_suspension_requested()


def is_closed(client: SyncPrefectClient) -> bool:
    return client._closed


def stored_values(transaction: BaseTransaction) -> dict[str, Any]:
    return transaction._stored_values


def flush_events() -> None:
    """Wait for this process's events, without starting a worker if there were none."""
    for worker in list(EventsWorker._instances.values()):  # type: ignore[misc]
        if isinstance(worker, EventsWorker):
            worker.wait_until_empty()


def local_futures(value: object) -> list[PrefectConcurrentFuture[Any]]:
    """The futures in `value` that are completed in this process."""
    found = []

    def visit(item: object, context: object) -> object:
        if isinstance(item, PrefectConcurrentFuture):
            found.append(item)
        return item

    visit_collection(value, visit, return_data=False, context={})
    return found
