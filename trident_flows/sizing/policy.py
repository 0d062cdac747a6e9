"""From a task's history and declaration to the size of its next attempt."""

from collections.abc import Sequence
from dataclasses import dataclass

from trident_flows.model.records import Attempt, Bounds, Declaration, Recommendation, Status
from trident_flows.model.units import MIB, format_memory, round_up_mib
from trident_flows.sizing.cpu import recommend_cpus
from trident_flows.sizing.memory import Envelope, Estimate

MIN_SAMPLES = 3
MIN_BYTES = 32 * MIB
# Peaks of the code before an edit are evidence, but weaker.
EDIT_MARGIN = 1.15
RETRY_GROWTH = 2.0
# An OOM that a later success has explained keeps sizes this far above what failed, until this
# many successes on inputs as large have spoken for themselves.
OOM_MARGIN = 1.25
OOM_OUTLIVED_AFTER = 50


@dataclass(frozen=True)
class _Floor:
    size: float
    input_bytes: int | None
    failed: int


class Sizer:
    """Fitted once to a task's finished attempts, oldest first; then each call is quick.

    `stale_before` is the start of the latest drift in memory. `fingerprint` is the code's now.
    """

    def __init__(
        self, history: Sequence[Attempt], fingerprint: str | None, stale_before: float | None = None
    ) -> None:
        fresh = [a for a in history if stale_before is None or a.time >= stale_before]
        usable = [attempt for attempt in fresh if attempt.has_own_peak]
        same_code = [a for a in usable if fingerprint and a.fingerprint == fingerprint]
        self._by_code = len(same_code) >= MIN_SAMPLES
        self._samples = same_code if self._by_code else usable
        self._edited = any(a.fingerprint not in (None, fingerprint) for a in self._samples)
        self._edited &= fingerprint is not None
        self._envelope = Envelope(self._samples) if self._samples else None
        self._floors = _oom_floors(fresh, fingerprint if self._by_code else None)
        self._cpus: dict[float | None, tuple[float, str]] = {}
        self._notes = []
        if stale := sum(attempt.has_own_peak for attempt in history) - len(usable):
            self._notes.append(f"{stale} sample(s) from before a drift no longer count")
        if shared := sum(attempt.shared_process for attempt in fresh):
            self._notes.append(f"{shared} attempt(s) shared a process, so their peaks are not used")

    def recommend(
        self, declared: Declaration, input_bytes: int | None, bounds: Bounds
    ) -> Recommendation:
        basis, estimate = self._estimate(declared, input_bytes, bounds)
        size, reasons = estimate.size, [*self._notes, *estimate.reasons]
        for floor, reason in self._lower_bounds(declared, input_bytes, basis):
            if floor > size:
                size = floor
                reasons.append(f"{reason}: raised to {format_memory(size)}")
        memory, ceiling = round_up_mib(size), ceiling_of(declared, bounds)
        if ceiling is not None and memory > ceiling:
            memory = ceiling
            name = "max_memory" if ceiling == declared.max_memory_bytes else "the budget"
            reasons.append(f"clamped to {name}, {format_memory(ceiling)}")
        if declared.cpus not in self._cpus:
            self._cpus[declared.cpus] = recommend_cpus(declared.cpus, self._samples)
        cpus, cpu_reason = self._cpus[declared.cpus]
        return Recommendation(
            task=declared.task,
            memory_bytes=memory,
            cpus=cpus,
            basis=basis,
            samples=len(self._samples),
            extrapolated=estimate.extrapolated,
            reasons=(*reasons, cpu_reason),
        )

    def _estimate(
        self, declared: Declaration, input_bytes: int | None, bounds: Bounds
    ) -> tuple[str, Estimate]:
        count = len(self._samples)
        learnt = self._envelope.estimate(input_bytes) if self._envelope else None
        if learnt is None or count < MIN_SAMPLES:
            basis = "declared" if declared.memory_bytes else "default"
            size = declared.memory_bytes or bounds.default_bytes
            thin = f"not enough data ({count} of {MIN_SAMPLES} samples)"
            if learnt and learnt.size > size:
                why = f"{thin}, but the {basis} {format_memory(size)} looks too small"
                return "task", Estimate(learnt.size, (why, *learnt.reasons), learnt.extrapolated)
            return basis, Estimate(size, (f"{thin}, so the {basis} {format_memory(size)} stands",))
        source = "this code" if self._by_code else "this task"
        widened, reasons = (
            learnt.size,
            [f"{count} successful attempts of {source}", *learnt.reasons],
        )
        if self._edited:
            widened *= EDIT_MARGIN
            reasons.append(f"the code has changed, which widens it to {format_memory(widened)}")
        basis = "fingerprint" if self._by_code else "task"
        return basis, Estimate(widened, tuple(reasons), learnt.extrapolated)

    def _lower_bounds(
        self, declared: Declaration, input_bytes: int | None, basis: str
    ) -> list[tuple[float, str]]:
        bounds = [(0.0 if basis == "declared" else MIN_BYTES, "below the smallest request")]
        if self._floors:
            worst = max(self._floors, key=lambda floor: _scaled(floor, input_bytes))
            reason = f"an attempt ran out of memory (OOM) at {format_memory(worst.failed)}"
            bounds.append((_scaled(worst, input_bytes), reason))
        if declared.oom_retries == 0 and declared.memory_bytes:
            bounds.append((declared.memory_bytes, "oom_retries=0 keeps the declared size"))
        return bounds


def ceiling_of(declared: Declaration, bounds: Bounds) -> int | None:
    return min(filter(None, (declared.max_memory_bytes, bounds.ceiling_bytes)), default=None)


def retry_size(
    declared: Declaration, failed_bytes: int, peak_bytes: int, retry: int, bounds: Bounds
) -> int | None:
    """The size of OOM retry number `retry`, from 1; `None` if there may be no such retry."""
    ceiling = ceiling_of(declared, bounds)
    if retry > declared.oom_retries or (ceiling is not None and failed_bytes >= ceiling):
        return None
    size = round_up_mib(RETRY_GROWTH * max(failed_bytes, peak_bytes))
    if retry == declared.oom_retries:
        # The last try gets all that it may have, so that no task fails for a guess of ours.
        size = ceiling or max(size, declared.memory_bytes or 0)
    return min(size, ceiling or size)


def _oom_floors(history: Sequence[Attempt], only_fingerprint: str | None) -> list[_Floor]:
    floors = []
    later: list[int | None] = []
    for attempt in reversed(history):
        if attempt.status is Status.SUCCEEDED:
            later.append(attempt.input_bytes)
        if attempt.status is not Status.OOM:
            continue
        if only_fingerprint and attempt.fingerprint != only_fingerprint:
            continue
        # A killed attempt needed more than its peak, and more than it was given.
        peak = 0 if attempt.shared_process else attempt.peak_memory_bytes or 0
        failed = max(peak, attempt.granted_memory_bytes or 0)
        if attempt.granted_memory_bytes is None and attempt.error != "MemoryError":
            failed = max(failed, 0 if attempt.shared_process else attempt.memory_limit_bytes or 0)
        reach = 0.9 * (attempt.input_bytes or 0)
        successes = sum(size is None or size >= reach for size in later)
        factor = RETRY_GROWTH if not successes else OOM_MARGIN
        size = peak if successes >= OOM_OUTLIVED_AFTER else failed * factor
        floors.append(_Floor(size, attempt.input_bytes, failed))
    return floors


def _scaled(floor: _Floor, input_bytes: int | None) -> float:
    """An OOM on a large input says little about a small one."""
    if input_bytes is None or not floor.input_bytes:
        return floor.size
    return floor.size * min(1.0, input_bytes / (0.9 * floor.input_bytes))
