"""Airflow's part of `trident doctor`."""

import shlex
from collections.abc import Iterator
from importlib.metadata import version

from trident_flows.doctor.verdict import FAILED, OK, SKIPPED, WARNING, Verdict, tell
from trident_flows.model.errors import SettingError

_INSTALL = 'Run: pip install "trident-flows[airflow]", wherever Airflow runs.'
_REMOTE = ("Celery", "Kubernetes", "Edge")


def check() -> Iterator[Verdict]:
    from airflow.providers_manager import ProvidersManager

    from airflow_provider import config

    found = version("apache-airflow")
    if "trident-flows" not in ProvidersManager().providers:
        yield Verdict("airflow", FAILED, f"{found} does not find the provider", _INSTALL)
        return
    try:
        config.sizing()
        is_profiling, is_applying = config.profiles_every_task(), config.applies_to_every_task()
    except Exception as error:
        fix = "Correct it in airflow.cfg, or in its AIRFLOW__TRIDENT__ variable."
        yield Verdict("airflow", FAILED, str(error), fix)
        return
    from airflow_provider.compat import scheduler
    from airflow_provider.plugin import TridentPlugin  # noqa: F401

    if not scheduler.is_hooked():
        yield Verdict("airflow", FAILED, f"the scheduler of {found} cannot apply sizes", _INSTALL)
    elif is_profiling:
        does = "sized" if is_applying else "measured"
        yield Verdict("airflow", OK, f"{found} loads the provider, and every task is {does}")
    else:
        detail = f"{found} loads the provider, but only tasks that ask for it are measured"
        yield Verdict("airflow", OK, detail, "For all tasks, set [trident] profile = True.")
    yield from _check_routes()
    yield from _check_store()


def _check_routes() -> Iterator[Verdict]:
    from airflow.providers.common.compat.sdk import conf

    from airflow_provider import config
    from airflow_provider.compat import scheduler

    sizing = config.sizing()
    has_pods = "Kubernetes" in conf.get("core", "executor")
    if config.applies_to_every_task() and not (sizing.pool or sizing.queues or has_pods):
        detail = "apply is on, but this executor has no pods, and no pool or queues are named"
        yield Verdict("airflow", WARNING, detail, "Set [trident] pool, or [trident] queues.")
    if not sizing.pool:
        return
    try:
        exists = scheduler.has_pool(sizing.pool)
    except Exception as error:  # A worker may have no way to Airflow's database.
        cause = type(error).__name__
        yield Verdict("airflow", SKIPPED, f"the pool {sizing.pool!r} cannot be read here ({cause})")
        return
    if not exists:
        fix = f"Run: airflow pools set {shlex.quote(sizing.pool)} SLOTS DESCRIPTION"
        yield Verdict("airflow", FAILED, f"there is no pool named {sizing.pool!r}", fix)


def _check_store() -> Iterator[Verdict]:
    from airflow.providers.common.compat.sdk import conf

    from airflow_provider import config
    from trident_flows.doctor.storage import check_store
    from trident_flows.history.location import locate

    name = config.connection_id()
    try:
        store = locate()
    except Exception as error:
        cause = error if isinstance(error, SettingError) else type(error).__name__
        fix = f"Add a connection of type trident named {name!r}, or correct [trident] conn_id."
        yield Verdict("airflow", FAILED, f"its store cannot be found ({cause})", fix)
        return
    if name:  # Then it may not be the store that the other checks looked at.
        yield from (each._replace(check=f"airflow {each.check}") for each in check_store(store))
    if store.is_file and any(kind in conf.get("core", "executor") for kind in _REMOTE):
        fix = "Set [trident] conn_id, or TRIDENT_DB, to a PostgreSQL database."
        yield Verdict("airflow", WARNING, "workers elsewhere cannot share a SQLite store", fix)


if __name__ == "__main__":
    tell(check())
