"""Our own CSV of finished attempts. docs/history.md describes its columns."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trident_flows.history.importers.cells import EMPTY, Conventions, mistaken_for_seconds
from trident_flows.history.importers.table import read_table
from trident_flows.model.errors import InputFileError
from trident_flows.model.records import Attempt, Status, has_control_characters

REQUIRED = ("task", "submit", "end", "peak_memory_bytes")
TIMES = ("submit", "end")
SIZES = ("requested_memory_bytes", "input_bytes", "peak_memory_bytes")
NUMBERS = ("runtime_s", "requested_cpus", "cpu_percent")
TEXTS = ("task", "run", "code_id", "code", "status")
# How many rows are looked at to learn how the file writes numbers and dates.
SAMPLE_ROWS = 5000

_STATUSES = {str(status): status for status in Status if status is not Status.RUNNING} | {
    "success": Status.SUCCEEDED,
    "completed": Status.SUCCEEDED,
    "out_of_memory": Status.OOM,
    "oomkilled": Status.OOM,
}


def read_attempts(path: Path, fingerprint_code: Callable[[str], str]) -> Iterator[Attempt]:
    """The same row always gets the same id, so importing it again adds nothing."""
    rows = read_table(path, (*TEXTS, *TIMES, *SIZES, *NUMBERS), REQUIRED)
    sample = list(islice(rows, SAMPLE_ROWS))
    conventions = Conventions.infer(
        (cells.get(name, "") for _, cells in sample for name in SIZES + NUMBERS),
        (cells[name] for _, cells in sample for name in TIMES),
    )
    if kind := mistaken_for_seconds([cells[name] for _, cells in sample for name in TIMES]):
        raise InputFileError(
            f"{path}, line {sample[0][0]}: submit {sample[0][1]['submit']!r} looks like {kind}; "
            "write times like 2024-05-31 12:00:00"
        )
    repeats: Counter[bytes] = Counter()
    for line, cells in chain(sample, rows):
        try:
            fields = _fields(_values(cells, conventions), fingerprint_code)
        except ValueError as error:
            raise InputFileError(f"{path}, line {line}: {error}") from None
        identity = [fields[n] for n in ("task", "started", "ended", "peak_memory_bytes")]
        digest = hashlib.sha256(repr(identity).encode()).digest()[:12]
        repeats[digest] += 1  # Two jobs may be alike in every figure.
        yield Attempt(id=f"{digest.hex()}-{repeats[digest]}", origin="import", **fields)


def _values(cells: dict[str, str], conventions: Conventions) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in cells.items():
        if not text or (name != "task" and text.lower() in EMPTY):
            continue
        try:
            if name in TIMES:
                values[name] = conventions.time(text)
            elif name in SIZES:
                values[name] = conventions.size(text)
            elif name in NUMBERS:
                values[name] = conventions.number(
                    text.removesuffix("%").strip() if name == "cpu_percent" else text
                )
            elif name != "code" and has_control_characters(text):
                raise ValueError("holds a control character")
            else:
                values[name] = unicodedata.normalize("NFC", text)
        except ValueError as error:
            raise ValueError(f"{name} {text[:60]!r} {str(error).removeprefix('it=')}") from None
    return values


def _fields(values: dict[str, Any], fingerprint_code: Callable[[str], str]) -> dict[str, Any]:
    status = _STATUSES.get(values.get("status", "succeeded").lower())
    if status is None:
        allowed = "succeeded, failed, oom, killed or lost"
        raise ValueError(f"status {values['status']!r} must be {allowed}")
    for name in REQUIRED:
        # An attempt that died may never have been measured.
        if name not in values and (name != "peak_memory_bytes" or status is Status.SUCCEEDED):
            raise ValueError(f"{name} is empty")
    if values["end"] < values["submit"]:
        raise ValueError(f"end is {values['submit'] - values['end']:,.1f} s before submit")
    runtime = values.get("runtime_s", values["end"] - values["submit"])
    code = values.get("code")
    return {
        "task": values["task"],
        "status": status,
        "started": values["submit"],
        "ended": values["end"],
        "run_id": values.get("run"),
        "fingerprint": values.get("code_id") or (fingerprint_code(code) if code else None),
        "input_bytes": values.get("input_bytes"),
        "declared_memory_bytes": values.get("requested_memory_bytes") or None,
        "granted_memory_bytes": values.get("requested_memory_bytes") or None,
        "declared_cpus": values.get("requested_cpus") or None,
        "granted_cpus": values.get("requested_cpus") or None,
        "peak_memory_bytes": values.get("peak_memory_bytes"),
        "runtime_s": runtime,
        "cpu_seconds": runtime * values["cpu_percent"] / 100 if "cpu_percent" in values else None,
    }
