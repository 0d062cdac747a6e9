"""Commands about sizes: status, recommend, explain and pin."""

import sys
from typing import Any

from trident_flows.advisor.advisor import Advisor, Summary
from trident_flows.cli.output import Column, Format, moment, number, print_one, print_rows, say
from trident_flows.model.records import Recommendation, Status
from trident_flows.model.units import format_memory, round_up_mib

_STATUS_COLUMNS = [
    Column("Task", "task"),
    Column("Declared", "declared_memory_bytes", format_memory),
    Column("Used", "used_memory_bytes", format_memory),
    Column("Recommended", "recommended_memory_bytes", format_memory),
    Column("CPUs", "recommended_cpus", number),
    Column("Samples", "samples", number),
    Column("OOMs", "ooms", number),
    Column("Note", "note"),
]
_BASES = {
    "fingerprint": "history of the same code",
    "task": "history of the same task",
    "similar": "history of similar code",
    "owner": "history of the same owner or pipeline",
    "others": "history of other tasks",
    "declared": "the declared size",
    "default": "the default size",
    "pinned": "a pin, which `trident unpin` removes",
}
_ROUTES = {
    "declared": "",
    "pinned": "",
    "history": ", with no trained code model",
    "bypass": "; the gate skipped the code model",
    "fusion": ", fused with the code model",
}


def status(advisor: Advisor, risk: float, form: Format) -> None:
    rows = (_status_row(advisor.summary(task, risk=risk)) for task in advisor.store.task_names())
    empty = f"No tasks in {advisor.store.location} yet. Run one that has @trident_task."
    print_rows(rows, [column.key for column in _STATUS_COLUMNS], _STATUS_COLUMNS, form, empty)


def _status_row(summary: Summary) -> dict[str, Any]:
    advice, alarms = summary.recommendation, summary.evidence.alarms
    notes = [] if advice.is_own else ["borrowed from other tasks"]
    notes = ["not enough data"] if advice.route == "declared" else notes
    if summary.latest.shared_process and summary.used_bytes is None:
        notes = ["shares its process"]
    if (
        summary.latest.status is Status.OOM
        and advice.memory_bytes == summary.declared.max_memory_bytes
    ):
        notes = ["ran out of memory; raise max_memory"]
    samples = advice.samples
    if advice.basis == "pinned":  # Its history was not consulted, and is there all the same.
        notes, samples = ["pinned"], sum(a.has_own_peak for a in summary.evidence.fresh())
    if alarms:
        notes.append(f"{alarms[-1].metric} drifted {alarms[-1].direction}")
    return {
        "task": summary.task,
        "declared_memory_bytes": summary.declared.memory_bytes,
        "used_memory_bytes": summary.used_bytes,
        "recommended_memory_bytes": advice.memory_bytes,
        "recommended_cpus": advice.cpus,
        "samples": samples,
        "ooms": summary.ooms,
        "note": "; ".join(notes),
    }


def pin(advisor: Advisor, task: str, memory_bytes: int | None, form: Format) -> None:
    """`None` unpins it."""
    advisor.require(task)
    advisor.store.choices.pin(task, memory_bytes and round_up_mib(memory_bytes))
    summary = advisor.summary(task)
    recommend(summary, form)
    if memory_bytes and (used := summary.used_bytes or 0) > memory_bytes:
        print(f"trident: {task} has used {format_memory(used)}, which is more", file=sys.stderr)


def pins(advisor: Advisor, task: str | None, form: Format) -> None:
    if task is not None:
        advisor.require(task)
    found = sorted(advisor.store.choices.pins().items())
    rows = [{"task": name, "memory_bytes": size} for name, size in found if task in (None, name)]
    columns = [Column("Task", "task"), Column("Pinned", "memory_bytes", format_memory)]
    print_rows(rows, ["task", "memory_bytes"], columns, form, "Nothing is pinned.")


def recommend(summary: Summary, form: Format) -> None:
    advice = summary.recommendation
    if form is Format.TABLE:
        say(_headline(advice), "bold")
        for reason in advice.reasons:
            say(f"  - {reason}")
    else:
        print_one(_as_row(advice), form)


def _headline(advice: Recommendation) -> str:
    gpu = (
        f", gpu_memory {format_memory(advice.gpu_memory_bytes)}" if advice.gpu_memory_bytes else ""
    )
    return f"{advice.task}: memory {format_memory(advice.memory_bytes)}, cpus {advice.cpus:g}{gpu}"


def _as_row(advice: Recommendation) -> dict[str, Any]:
    steps = [
        {"resource": step.resource, "step": step.name, "bytes": step.size, "text": step.text}
        for step in advice.steps
    ]
    return vars(advice) | {"steps": steps}


def explain(summary: Summary, form: Format) -> None:
    facts = _facts(summary)
    if form is not Format.TABLE:
        print_one(facts, form)
        return
    for title, text in _evidence_lines(summary, facts):
        say(f"{title:<11}{text}")
    say()
    advice = summary.recommendation
    say(_headline(advice), "bold")
    for step in advice.steps:
        name = step.name if step.resource == "memory" else f"GPU {step.name}"
        say(f"  {name:<17}{format_memory(step.size) if step.size else '':>8}  {step.text}")
    say(f"  {advice.reasons[-1]}")


def _facts(summary: Summary) -> dict[str, Any]:
    counted = [attempt for attempt in summary.evidence.fresh() if attempt.has_own_peak]
    peaks = sorted(attempt.peak_memory_bytes or 0 for attempt in counted)
    inputs = [attempt.input_bytes for attempt in counted if attempt.input_bytes is not None]
    return _as_row(summary.recommendation) | {
        "fingerprint": summary.latest.fingerprint,
        "declared_memory_bytes": summary.declared.memory_bytes,
        "max_memory_bytes": summary.declared.max_memory_bytes,
        "last_granted_memory_bytes": summary.latest.granted_memory_bytes,
        "lowest_peak_bytes": min(peaks, default=None),
        "median_peak_bytes": peaks[len(peaks) // 2] if peaks else None,
        "highest_peak_bytes": summary.used_bytes,
        "smallest_input_bytes": min(inputs, default=None),
        "largest_input_bytes": max(inputs, default=None),
        "sampled_peaks": sum(attempt.peak_method == "sampled" for attempt in counted),
        "ooms": summary.ooms,
        "drift": [f"{a.describe()}, from {moment(a.started)}" for a in summary.evidence.alarms],
    }


def _evidence_lines(summary: Summary, facts: dict[str, Any]) -> list[tuple[str, str]]:
    def size(key: str, otherwise: str = "") -> str:
        return otherwise if facts[key] is None else format_memory(facts[key])

    latest = summary.latest
    declared, most = size("declared_memory_bytes", "unset"), size("max_memory_bytes", "unset")
    granted = size("last_granted_memory_bytes", "nothing by Trident")
    lines = [
        ("Task", f"{summary.task}, code {latest.fingerprint or 'unknown'}"),
        ("Declared", f"memory {declared}, max_memory {most}"),
        ("Route", f"{_BASES[facts['basis']]}{_ROUTES[facts['route']]}"),
        ("Last run", f"{moment(latest.time)}, {latest.status}, granted {granted}"),
    ]
    if facts["highest_peak_bytes"] is not None:
        span = f"{size('lowest_peak_bytes')} to {size('highest_peak_bytes')}"
        lines.append(("Peaks", f"{span}, median {size('median_peak_bytes')}"))
    if facts["sampled_peaks"]:
        lines.append(("", f"{facts['sampled_peaks']} were only sampled and may miss a short spike"))
    if facts["largest_input_bytes"] is not None:
        lines.append(("Inputs", f"{size('smallest_input_bytes')} to {size('largest_input_bytes')}"))
    lines.append(("OOMs", str(facts["ooms"])))
    return lines + [("Drift", text) for text in facts["drift"] or ["none found"]]
