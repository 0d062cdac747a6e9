"""Loaded by every Airflow process. Until something is configured, it changes nothing."""

from functools import cache

from airflow.providers.common.compat.sdk import AirflowPlugin

from airflow_provider import config


@cache
def _store() -> str:
    from airflow_provider.hooks import configured_store

    return configured_store()


if config.connection_id():
    from trident_flows.settings import use_store_from

    use_store_from(_store)


def _listeners() -> list[object]:
    # Airflow refuses DAGs with end_from_trigger=True while any listener is installed.
    if not config.profiles_every_task():
        return []
    from airflow_provider.listener import Profiler

    return [Profiler()]


class TridentPlugin(AirflowPlugin):  # type: ignore[misc]
    name = "trident"
    listeners = _listeners()
