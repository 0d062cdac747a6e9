"""What a launcher asks before it starts an attempt elsewhere, and what it is told."""

from dataclasses import dataclass, field, replace
from typing import Any

from trident_flows.model.records import PINNED, Bounds, Launch, Recommendation, Source
from trident_flows.model.units import format_memory
from trident_flows.tuning.space import Tuned, Tuning


@dataclass(frozen=True)
class Question:
    launch: Launch
    bounds: Bounds = field(default_factory=Bounds)
    source: Source | None = None
    # JSON values to measure the input from, where the launcher may not touch files itself.
    # The launch's own input is then what the other arguments add.
    arguments: list[Any] | None = None
    # Given for a retry, which grows if the task run's last try may have run out of memory.
    retry_of: str | None = None
    # No retry is smaller than the try before it.
    last_size: int | None = None
    # Where an OOM costs a whole try, other tasks' history may not lower what this one declares.
    is_cautious: bool = False
    # With no try left after this one, it is not used at all.
    is_last_try: bool = False
    tuning: Tuning | None = None
    # Only a plan needs it, and it may be slow to find.
    wants_slowdown: bool = False

    def as_declared(self, why: str) -> "Answer":
        declared = self.launch.declared
        basis = "declared" if declared.memory_bytes else "default"
        size = declared.memory_bytes or self.bounds.default_bytes
        size = min(size, self.bounds.ceiling_for(declared) or size)
        reason = f"{why}, so the {basis} {format_memory(size)} stands"
        advice = Recommendation(declared.task, size, declared.cpus or 1, basis, 0, False, (reason,))
        advice = replace(advice, gpu_memory_bytes=declared.gpu_memory_bytes)
        answer = Answer(advice, self.launch.input_bytes)
        return answer.raised_to(self.last_size or 0, "the last try had more")


@dataclass(frozen=True)
class Answer:
    advice: Recommendation
    input_bytes: int | None
    # False where the size is only a default, or is borrowed from other tasks.
    is_own: bool = False
    knows_cpus: bool = False
    # The most that the task has been seen to use, or to fail with.
    most_bytes: int = 0
    seconds: float | None = None
    tuned: Tuned | None = None
    slowdown: tuple[tuple[float, float], ...] = ()

    @property
    def memory_bytes(self) -> int:
        return self.advice.memory_bytes

    @property
    def is_informed(self) -> bool:
        """Whether anything is known of the task's size at all."""
        return self.is_own or self.advice.basis != "default"

    def raised_to(self, size: int, why: str) -> "Answer":
        if size <= self.memory_bytes:
            return self
        reasons = (*self.advice.reasons, f"{why}: raised to {format_memory(size)}")
        advice = replace(self.advice, memory_bytes=size, reasons=reasons)
        return replace(self, advice=advice, is_own=True)


def pinned(question: Question, size: int) -> Answer:
    declared = question.launch.declared
    reasons = (f"pinned to {format_memory(size)}",)
    advice = Recommendation(
        declared.task, size, declared.cpus or 1, PINNED, 0, False, reasons, PINNED
    )
    return Answer(advice, question.launch.input_bytes, is_own=True, most_bytes=size)
