"""Reads a plan's SPEC file. docs/planning.md describes it."""

import difflib
import json
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trident_flows.history.importers.text import read_lines
from trident_flows.model.errors import InputFileError, SettingError
from trident_flows.model.units import parse_cpus, parse_gpus, parse_request
from trident_flows.planning.problem import Option, Pool, Stage

T = TypeVar("T")

MAX_LINES = 50_000
DEFAULT_MEMORY = "1Mi"


def _seconds(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 1e-9 <= float(value) <= 1e9:
            return float(value)
    raise SettingError(f"{name}={value!r} must be a number of seconds above zero")


def _gpus(value: Any, name: str) -> float:
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return parse_gpus(value, name)


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Count = Annotated[int, BeforeValidator(_not_bool), Field(ge=0, le=10**12)]
Positive = Annotated[Count, Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Pool(_Strict):
    name: Name
    nodes: Annotated[Count, Field(le=10**6)] = 1
    cpus: Any
    memory: Any
    gpus: Annotated[Count, Field(le=256)] = 0
    gpu_memory: Any = None


class _Stage(_Strict):
    name: Name
    # Each of these is one value for every pool, or a value by pool.
    seconds_per_item: Any
    cpus: Any = 1
    memory: Any = DEFAULT_MEMORY
    gpus: Any = 0
    gpu_memory: Any = None
    items: Positive | None = None
    after: Annotated[list[Name], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    max_replicas: Positive | None = None


class _Spec(_Strict):
    pools: list[_Pool]
    stages: list[_Stage]


def read_spec(path: Path) -> tuple[list[Stage], list[Pool]]:
    data = _load(path)
    if not isinstance(data, dict):
        raise InputFileError(f"{path} must hold `pools` and `stages`")
    try:
        spec = _Spec.model_validate(data)
    except ValidationError as error:
        raise InputFileError(f"{path}: {_describe(error, data)}") from None
    where = ""
    try:
        pools, stages = [], []
        for pool in spec.pools:
            where = f"pool {pool.name!r}"
            pools.append(_pool(pool))
        for stage in spec.stages:
            where = f"stage {stage.name!r}"
            stages.append(_stage(stage, [pool.name for pool in pools]))
    except SettingError as error:
        raise InputFileError(f"{path}: {where}: {error}") from None
    return stages, pools


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    keys = [key for key, _ in pairs]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise SettingError(f"the key {twice[0]!r} appears twice")
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if key.value != "<<"])
        return super().construct_mapping(node, deep)


def _load(path: Path) -> Any:
    lines = list(islice(read_lines(path), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise InputFileError(f"{path} has more than {MAX_LINES:,} lines")
    text = "".join(lines).replace("\xa0", " ")
    try:
        with suppress(json.JSONDecodeError):  # JSON may be indented with tabs; YAML may not.
            return json.loads(text, object_pairs_hook=_unique)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputFileError(f"{path}{line}: not valid YAML or JSON: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputFileError(f"{path}: not valid YAML or JSON: {error}") from None


def _describe(error: ValidationError, data: dict[str, Any]) -> str:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place, model, where = problem["loc"], _Spec.model_fields, ""
    if len(place) >= 2 and isinstance(place[1], int):
        section = str(place[0])
        item = data[section][place[1]] if isinstance(data[section], list) else None
        name = item.get("name") if isinstance(item, dict) else None
        where = f"{section[:-1]} {name!r}: " if name else f"{section[:-1]} {place[1] + 1}: "
        place, model = place[2:], (_Pool if section == "pools" else _Stage).model_fields
    key = str(place[0]) if place else ""
    if problem["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key.lower(), list(model), n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(model)}"
        return f"{where}unknown key {key!r}; {hint}"
    if problem["type"] == "missing":
        return f"{where}{key} is missing"
    return f"{where}{key}: {problem['msg']}" if key else f"{where}must be keys and values"


def _pool(pool: _Pool) -> Pool:
    gpu_memory = None if pool.gpu_memory is None else parse_request(pool.gpu_memory, "gpu_memory")
    cpus, memory = parse_cpus(pool.cpus), parse_request(pool.memory)
    return Pool(pool.name, pool.nodes, cpus, memory, pool.gpus, gpu_memory)


def _stage(stage: _Stage, pools: list[str]) -> Stage:
    def by_pool(key: str, parse: Callable[[Any, str], T]) -> dict[str, T]:
        value = getattr(stage, key)
        if not isinstance(value, dict):
            return {} if value is None else dict.fromkeys(pools, parse(value, key))
        if unknown := [str(name) for name in value if str(name) not in pools]:
            known = ", ".join(pools)
            raise SettingError(f"{key} names the unknown pool {unknown[0]!r}; there are {known}")
        return {str(name): parse(each, key) for name, each in value.items()}

    seconds, gpus = by_pool("seconds_per_item", _seconds), by_pool("gpus", _gpus)
    cpus, memory = by_pool("cpus", parse_cpus), by_pool("memory", parse_request)
    gpu_memory = by_pool("gpu_memory", parse_request)
    if not seconds:
        raise SettingError("seconds_per_item is empty")
    if gpu_memory and not any(gpus.values()):
        raise SettingError("gpu_memory needs gpus too, such as 1 or 0.5")
    if gpus and not isinstance(stage.seconds_per_item, dict):
        # One speed cannot be true both with a GPU and without.
        seconds = {pool: each for pool, each in seconds.items() if pool in gpus}
    for key, values in (("cpus", cpus), ("memory", memory)):
        if missing := [pool for pool in seconds if pool not in values]:
            raise SettingError(f"{key} has no value for the pool {missing[0]!r}")
    options = {
        pool: Option(
            each,
            cpus[pool],
            memory[pool],
            gpus.get(pool, 0),
            gpu_memory.get(pool, 0) * bool(gpus.get(pool)),
        )
        for pool, each in seconds.items()
    }
    return Stage(stage.name, options, stage.items, tuple(stage.after), stage.max_replicas)
