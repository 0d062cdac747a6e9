"""Settings from the environment. They are read at each use, never at import."""

import os
from enum import StrEnum

from trident_flows.model.errors import SettingError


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


def store_setting() -> str:
    return os.environ.get("TRIDENT_DB", "").strip()
