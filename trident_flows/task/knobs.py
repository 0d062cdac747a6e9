"""The arguments of a function that `tune` may set."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from trident_flows.model.errors import SettingError
from trident_flows.tuning.space import Space, Tuning, is_number

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Knobs:
    """An argument is tuned if it is left out, or is its default: orchestrators pass those."""

    def __init__(self, function: Callable[..., Any], space: Space, task: str) -> None:
        self.space = space
        try:
            parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):
            raise SettingError(f"tune cannot tell what arguments {task} takes") from None
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        offered = {name: each for name, each in parameters.items() if each.kind in named}
        if unknown := [knob.name for knob in space.knobs if knob.name not in offered]:
            raise SettingError(
                f"tune names {unknown[0]!r}, but {task} takes ({', '.join(offered)})"
            )
        self._defaults = {name: offered[name].default for name in space.lowest}
        self._places = {
            name: number
            for number, name in enumerate(parameters)
            if name in self._defaults and parameters[name].kind is named[0]
        }

    def _given(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: args[place] for name, place in self._places.items() if place < len(args)}
        given |= {name: kwargs[name] for name in self._defaults if name in kwargs}
        return {
            name: value
            for name, value in given.items()
            if not (
                value is self._defaults[name]
                or (is_number(value) and value == self._defaults[name])
            )
        }

    def request(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tuning | None:
        """`None` if the caller's own values leave nothing to tune, or to learn."""
        pinned = self._given(args, kwargs)
        start = {
            knob.name: knob.clamp(default) if is_number(default) else knob.low
            for knob in self.space.knobs
            for default in [self._defaults[knob.name]]
        }
        return Tuning(self.space, start, pinned) if self.space.holds(start | pinned) else None

    def apply(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Mapping[str, float]
    ) -> Arguments:
        given, values, named = self._given(args, kwargs), list(args), dict(kwargs)
        for knob in self.space.knobs:
            is_required = self._defaults[knob.name] is inspect.Parameter.empty
            if knob.name in given or not (knob.name in settings or is_required):
                continue
            value = settings.get(knob.name, knob.low)
            if self._places.get(knob.name, len(values)) < len(values):
                values[self._places[knob.name]] = value
            else:
                named[knob.name] = value
        return tuple(values), named
