"""The `[trident]` section of Airflow's configuration."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from airflow.providers.common.compat.sdk import conf


def profiles_every_task() -> bool:
    return bool(conf.getboolean("trident", "profile", fallback=False))


def connection_id() -> str | None:
    return _text("conn_id") or None


def is_selected(dag_id: str, task_id: str) -> bool:
    included, excluded = _text("include") or "*", _text("exclude")
    names = (dag_id, task_name(dag_id, task_id))
    return matches(names, included.split(",")) and not matches(names, excluded.split(","))


def task_name(dag_id: str, task_id: str) -> str:
    """In history, for a task that has no `@trident_task` to name it."""
    return f"{dag_id}.{task_id}"


def matches(names: Iterable[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern.strip()) for name in names for pattern in patterns)


def _text(key: str) -> str:
    return str(conf.get("trident", key, fallback="") or "").strip()
