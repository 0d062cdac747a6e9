"""The plan command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trident_flows.cli.output import Column, Format, number, print_json, print_rows, say
from trident_flows.cli.plan_spec import read_spec
from trident_flows.model.errors import InputFileError, SettingError
from trident_flows.model.log import logger
from trident_flows.planning.planner import plan
from trident_flows.planning.problem import Plan

CLOSE = 0.05
_COLUMNS = [
    Column("Stage", "stage"),
    Column("Replicas", "replicas", number),
    Column("Pools", "pools"),
    Column("Items/s", "items_per_second", number),
]
_TIME_COLUMNS = [Column("Starts s", "starts_s", number), Column("Ends s", "ends_s", number)]


def show(spec: Path, form: Format) -> None:
    stages, pools = read_spec(spec)
    try:
        solved = plan(stages, pools)
    except SettingError as error:
        raise InputFileError(f"{spec}: {error}") from None
    for note in solved.notes:
        logger.warning("trident: %s", note)
    if form is Format.JSON:
        print_json(_as_json(solved))
        return
    rows = [
        stage | {"stage": name, "pools": ", ".join(f"{p}: {n}" for p, n in stage["pools"].items())}
        for name, stage in _as_json(solved)["stages"].items()
    ]
    columns = _COLUMNS + (_TIME_COLUMNS if solved.makespan_s else [])
    print_rows(rows, [column.key for column in columns], columns, form)
    if form is Format.TABLE:
        say()
        say(_verdict(solved))


def _as_json(solved: Plan) -> dict[str, Any]:
    return {
        "items_per_second": solved.items_per_second,
        "makespan_s": solved.makespan_s,
        "bottleneck": solved.bottleneck,
        "method": solved.method,
        "gap": solved.gap,
        "notes": solved.notes,
        "stages": {
            name: {
                "replicas": stage.replicas,
                "pools": dict(stage.pools),
                "items_per_second": stage.items_per_second,
                "starts_s": stage.starts,
                "ends_s": stage.ends,
            }
            for name, stage in solved.stages.items()
        },
        "placements": [asdict(overlap) for overlap in solved.overlaps],
    }


def _verdict(solved: Plan) -> str:
    if solved.makespan_s:
        result = f"The run takes {number(solved.makespan_s)} s; {solved.bottleneck} takes longest."
    else:
        result = (
            f"{number(solved.items_per_second)} items/s; the bottleneck is {solved.bottleneck}."
        )
    if solved.method == "greedy":
        return f"{result} This is a greedy plan."
    if solved.gap is None:
        return result
    if solved.gap > CLOSE:
        return f"{result} The search stopped early, perhaps {solved.gap:.0%} short of the best."
    return f"{result} Within {solved.gap:.1%} of the best possible."
