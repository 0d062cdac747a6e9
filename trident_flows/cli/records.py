"""Commands that list or delete stored records: history, drift, prune and forget."""

import sys
from dataclasses import fields

from trident_flows.advisor.advisor import Advisor
from trident_flows.cli.output import Column, Format, moment, number, print_one, print_rows, say
from trident_flows.history.retention import Pruned
from trident_flows.model.records import Alarm, Attempt
from trident_flows.model.units import format_memory

TABLE_ROWS = 100
_INTERNAL = ("process", "heartbeat")

_HISTORY_COLUMNS = [
    Column("Started", "started", moment),
    Column("Task", "task"),
    Column("Status", "status"),
    Column("Peak", "peak_memory_bytes", format_memory),
    Column("Granted", "granted_memory_bytes", format_memory),
    Column("Input", "input_bytes", format_memory),
    Column("Time s", "runtime_s", number),
    Column("CPU s", "cpu_seconds", number),
    Column("Shared", "shared_process", lambda shared: "yes" if shared else ""),
]
_DRIFT_COLUMNS = [
    Column("Task", "task"),
    Column("Metric", "metric"),
    Column("Direction", "direction"),
    Column("Change", "ratio", lambda ratio: f"{ratio - 1:+.0%}"),
    Column("Started", "started", moment),
    Column("Detected", "detected", moment),
]


def history(advisor: Advisor, task: str | None, last: int | None, form: Format) -> None:
    _note_if_unknown(advisor, task)
    keys = [field.name for field in fields(Attempt) if field.name not in _INTERNAL]
    attempts = advisor.store.attempts(task, last)
    if form is Format.TABLE and last is None:
        newest = list(advisor.store.attempts(task, TABLE_ROWS + 1))
        if len(newest) > TABLE_ROWS:
            say(f"The newest {TABLE_ROWS} attempts; use --last or --format for more.", "dim")
        attempts = iter(newest[-TABLE_ROWS:])
    rows = ({key: getattr(attempt, key) for key in keys} for attempt in attempts)
    print_rows(rows, keys, _HISTORY_COLUMNS, form, f"No attempts in {advisor.store.location}.")


def drift(advisor: Advisor, task: str | None, form: Format) -> None:
    if task is not None:
        advisor.require(task)  # A typo must not read as calm.
    keys = [field.name for field in fields(Alarm)]
    print_rows(map(vars, advisor.alarms(task)), keys, _DRIFT_COLUMNS, form, "No drift found.")


def prune(advisor: Advisor, days: float, dry_run: bool, form: Format) -> None:
    _tell(advisor.prune(days, dry_run), f"all over {days:g} day(s) old", dry_run, form)


def forget(advisor: Advisor, task: str, dry_run: bool, form: Format) -> None:
    advisor.require(task)
    _tell(advisor.store.forget(task, dry_run), f"all that is known of {task}", dry_run, form)


def _tell(gone: Pruned, which: str, dry_run: bool, form: Format) -> None:
    if form is not Format.TABLE:
        print_one(gone._asdict(), form)
        return
    say(
        f"{'Would delete' if dry_run else 'Deleted'} {gone.attempts} attempt(s), {gone.runs} "
        f"record(s) of runs and {gone.sources} version(s) of code, {which}."
    )


def _note_if_unknown(advisor: Advisor, task: str | None) -> None:
    """An empty list is a true answer, but a misspelt name deserves a word."""
    if task is not None and not advisor.store.has_task(task):
        print(f"trident: {advisor.describe_unknown(task)}", file=sys.stderr)
