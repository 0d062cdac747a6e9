"""Settings from the environment. They are read at each use, never at import."""

import os
from collections.abc import Callable
from enum import StrEnum

from trident_flows.model.errors import SettingError
from trident_flows.model.records import DEFAULT_RISK

_ask_host: Callable[[], str] = str


class Mode(StrEnum):
    OFF = "off"
    OBSERVE = "observe"
    ADVISE = "advise"
    APPLY = "apply"


def resolve_mode(chosen: str | None, default: Mode) -> Mode:
    """The argument, else `TRIDENT_MODE`, else `default`."""
    name = "TRIDENT_MODE" if chosen is None else "mode"
    value = os.environ.get(name, "").strip() or default if chosen is None else chosen
    try:
        return Mode(str(value).lower())
    except ValueError:
        raise SettingError(f"{name}={value!r} must be one of {', '.join(Mode)}") from None


def resolve_risk(chosen: float | str | None = None) -> float:
    """The share of jobs that may hit OOM: the argument, else `TRIDENT_RISK`, else the default."""
    name = "TRIDENT_RISK" if chosen is None else "risk"
    value = os.environ.get(name, "").strip() or DEFAULT_RISK if chosen is None else chosen
    text = str(value).strip()
    try:
        risk = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        risk = 0.0
    if not 0.0001 <= risk <= 0.5:
        raise SettingError(f"{name}={value!r} must be from 0.0001 to 0.5; 0.01 or '1%' is 1 in 100")
    return risk


def stores_source() -> bool:
    value = os.environ.get("TRIDENT_STORE_SOURCE", "").strip().lower() or "true"
    if value not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise SettingError(f"TRIDENT_STORE_SOURCE={value!r} must be true or false")
    return value in ("true", "yes", "on", "1")


def store_setting() -> str:
    return os.environ.get("TRIDENT_DB", "").strip() or _ask_host()


def use_store_from(ask: Callable[[], str]) -> None:
    """Let an orchestrator's own configuration name the store, where `TRIDENT_DB` does not."""
    global _ask_host
    _ask_host = ask
