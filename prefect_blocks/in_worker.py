"""Runs a task's function inside a worker, with Prefect's context around it."""

import asyncio
import inspect
import os
import pickle
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import certifi
from prefect.client.orchestration import get_client
from prefect.concurrency.context import ConcurrencyContext
from prefect.context import AssetContext, SettingsContext, hydrated_context
from prefect.events.worker import EventsWorker, ProcessPoolForwardingEventsClient
from prefect.logging.configuration import ensure_logging_setup
from prefect.logging.handlers import set_api_log_sink
from prefect.logging.loggers import patch_print
from prefect.settings import get_current_settings
from prefect.transactions import Transaction
from prefect.utilities.callables import call_with_parameters

from prefect_blocks import compat, nested
from trident_flows.profiling.channel import Channel
from trident_flows.workers.stray_modules import adopt_main
from trident_flows.workers.transport import pack


def warm_up() -> None:
    """Do once, before forking, the slow parts of every worker's start. Opens no connection."""
    ensure_logging_setup()
    with hydrated_context():
        _tls_context(get_current_settings().api.ssl_cert_file)
    import httpcore  # noqa: F401  (httpx loads it with the first client.)

    import trident_flows.task  # noqa: F401


def flow_placeholder(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError("A worker knows its flow's name and settings, but cannot run it.")


@cache
def _tls_context(certificates: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=certificates or certifi.where())


@dataclass
class Call:
    settings: bytes
    flow_context: bytes
    contexts: dict[str, Any]
    transaction_values: dict[str, Any]

    def __call__(self, channel: Channel) -> Any:
        task_context = self.contexts["task_run_context"]
        _relay_through(channel)
        adopt_main(task_context["task"].fn)
        with (
            SettingsContext(**pickle.loads(self.settings)),
            self._hydrated(),
            patch_print() if task_context.get("log_prints") else nullcontext(),
            ConcurrencyContext(),
            self._transaction(channel),
        ):
            result = call_with_parameters(task_context["task"].fn, task_context["parameters"])
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            return nested.resolve_futures(result)

    @contextmanager
    def _hydrated(self) -> Iterator[None]:
        api = get_current_settings().api
        options = (
            None if api.tls_insecure_skip_verify else {"verify": _tls_context(api.ssl_cert_file)}
        )
        client = get_client(httpx_settings=options, sync_client=True)
        contexts = {"flow_run_context": pickle.loads(self.flow_context), **self.contexts}
        try:
            with hydrated_context(contexts, client):
                yield
        finally:
            compat.flush_events()

    @contextmanager
    def _transaction(self, channel: Channel) -> Iterator[None]:
        """A stand-in for the task's transaction. What the task notes in it is sent back."""
        with Transaction() as transaction:
            values = compat.stored_values(transaction)
            values.update(self.transaction_values)
            try:
                yield
            finally:
                given = self.transaction_values
                noted = {k: v for k, v in values.items() if k not in given or given[k] is not v}
                assets = AssetContext.get()
                metadata = assets.materialization_metadata if assets else {}
                if noted or metadata:
                    channel.send("notes", None, pack((noted, metadata)))


class _EventQueue:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def put(self, item: tuple[str, Any]) -> None:
        with suppress(OSError):
            self._channel.send(*item)


def _relay_through(channel: Channel) -> None:
    """Logs and events go to the flow's process at once, so a kill loses none."""
    queue = _EventQueue(channel)
    set_api_log_sink(lambda log: queue.put(("log", log)))
    EventsWorker.set_client_override(ProcessPoolForwardingEventsClient, event_queue=queue)
    nested.connect(channel)

    def send_directly() -> None:
        set_api_log_sink(None)
        EventsWorker.set_client_override(None)

    os.register_at_fork(after_in_child=send_directly)
