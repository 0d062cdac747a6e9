"""The one sizing policy. Live tasks, the commands, training and the backtest all ask it."""

import math
from collections import defaultdict
from collections.abc import Mapping

from trident_flows.model.records import (
    DEFAULT_RISK,
    PINNED,
    Attempt,
    Bounds,
    Declaration,
    Launch,
    Recommendation,
)
from trident_flows.model.units import format_memory, round_up_mib
from trident_flows.sizing.book import Book
from trident_flows.sizing.borrowing import MIN_TASKS, Digest
from trident_flows.sizing.cascade import Cascade, Decision, Embeddings
from trident_flows.sizing.cpu import recommend_cpus
from trident_flows.sizing.curve import Vector
from trident_flows.sizing.model import Model
from trident_flows.sizing.ooms import retry_size
from trident_flows.sizing.resource import MIN_BYTES, Resource
from trident_flows.sizing.tokens import TOKENS, token_vector
from trident_flows.sizing.track import MIN_SAMPLES


class Policy:
    """It knows only what it has been told, so it cannot look ahead. Not thread-safe."""

    def __init__(
        self,
        risk: float = DEFAULT_RISK,
        model: Model | None = None,
        embeddings: Embeddings | None = None,
    ) -> None:
        # By encoder, then by fingerprint.
        self.embeddings: dict[str, dict[str, Vector]] = defaultdict(dict)
        for encoder, vectors in (embeddings or {}).items():
            self.embeddings[encoder].update(vectors)
        # Memory that people have fixed, by task.
        self.pins: dict[str, int] = {}
        self._risk = risk
        self.use(model or Model())
        self._books = {resource: Book(resource, self.embeddings[TOKENS]) for resource in Resource}

    def use(self, model: Model) -> None:
        self.model = model
        self._cascade = Cascade(model, self.embeddings, self._risk)

    def observe(self, attempt: Attempt) -> None:
        """Take in a finished attempt. A task's attempts come in the order of their ends."""
        self._books[Resource.MEMORY].add(attempt)
        if attempt.peak_gpu_memory_bytes or attempt.ran_out_of_gpu_memory:
            self._books[Resource.GPU_MEMORY].add(attempt)

    def read_code(self, fingerprint: str, text: str) -> None:
        if fingerprint not in self.embeddings[TOKENS]:
            self.embeddings[TOKENS][fingerprint] = token_vector(text)

    def drifted(self, task: str, started: float) -> None:
        """The task's memory changed for good at `started`."""
        self._books[Resource.MEMORY].forget_before(task, started)

    def forget(self, task: str) -> None:
        """So that the task's attempts can be told afresh."""
        for book in self._books.values():
            book.forget(task)

    def knows_cpus(self, launch: Launch) -> bool:
        track = self._books[Resource.MEMORY].track(launch.declared.task)
        return len(track.cores(launch.fingerprint)) >= MIN_SAMPLES

    def digests(self, task: str) -> dict[Resource, Digest]:
        found = {resource: book.track(task).digest() for resource, book in self._books.items()}
        return {resource: digest for resource, digest in found.items() if digest}

    def lend(self, task: str, digests: Mapping[Resource, Digest]) -> None:
        """Let new tasks borrow from one whose attempts are not at hand."""
        for resource, digest in digests.items():
            self._books[resource].lend(task, digest)

    def would_borrow(self, launch: Launch) -> bool:
        """Whether other tasks have a bearing on this one's size."""
        resources = Resource.used_by(launch.declared)
        tracks = (self._books[resource].track(launch.declared.task) for resource in resources)
        return any(len(t) < MIN_SAMPLES or t.is_newly_edited(launch.fingerprint) for t in tracks)

    def recommend(self, launch: Launch, bounds: Bounds) -> Recommendation:
        declared = launch.declared
        memory = self.decide(launch, Resource.MEMORY, bounds)
        gpu = self.decide(launch, Resource.GPU_MEMORY, bounds) if declared.gpus else Decision()
        cores = self._books[Resource.MEMORY].track(declared.task).cores(launch.fingerprint)
        cpus, cpu_reason = recommend_cpus(declared.cpus, cores)
        gpu_steps = [step._replace(resource=Resource.GPU_MEMORY.value) for step in gpu.steps]
        gpu_reasons = [f"GPU memory: {step.text}" for step in gpu_steps]
        return Recommendation(
            task=declared.task,
            memory_bytes=int(memory.size),
            cpus=cpus,
            basis=str(memory.basis),
            samples=memory.forecast.samples if memory.forecast else 0,
            extrapolated=bool(memory.forecast and memory.forecast.extrapolated),
            reasons=(*(step.text for step in memory.steps), *gpu_reasons, cpu_reason),
            route=memory.route,
            predicted_memory_bytes=round(memory.predicted) if memory.predicted else None,
            gpu_memory_bytes=int(gpu.size) or None,
            predicted_gpu_memory_bytes=round(gpu.predicted) if gpu.predicted else None,
            steps=(*memory.steps, *gpu_steps),
        )

    def decide(self, launch: Launch, resource: Resource, bounds: Bounds) -> Decision:
        """A size of zero means that there is nothing to go by, and nothing to reserve."""
        if resource is Resource.MEMORY and (pin := self.pins.get(launch.declared.task)):
            decision = Decision(basis=PINNED, route=PINNED)
            decision.step("pin", pin, f"pinned to {format_memory(pin)}")
        else:
            decision = self._learnt(launch, resource, bounds)
        decision.size = round_up_mib(decision.size)
        ceiling, name = _ceiling(launch.declared, resource, bounds)
        if ceiling is not None and decision.size > ceiling:
            decision.step("ceiling", ceiling, f"clamped to {name}, {format_memory(ceiling)}")
        return decision

    def _learnt(self, launch: Launch, resource: Resource, bounds: Bounds) -> Decision:
        declared, decision = resource.declared(launch.declared), Decision()
        track = self._books[resource].track(launch.declared.task)
        if track.stale:
            text = f"{track.stale} sample(s) from before a drift no longer count"
            decision.step("evidence", None, text)
        if track.shared:
            text = f"{track.shared} attempt(s) shared a process, so their peaks are not used"
            decision.step("evidence", None, text)
        default = bounds.default_bytes if resource is Resource.MEMORY else 0
        self._from_history(decision, launch, resource, default)
        if (held := track.held_grant(launch, self._risk)) and decision.size > held:
            text = (
                f"it has filled each grant without an OOM, so it is held at {format_memory(held)}"
            )
            decision.step("hold", held, text)
        floors = [(0.0 if decision.size in (0, declared) else MIN_BYTES, "the smallest request")]
        if oom := track.worst_oom(launch):
            reason = f"an attempt ran out of memory (OOM) at {format_memory(oom.failed_bytes)}"
            floors.append((oom.floor(launch.input_bytes), reason))
        if launch.declared.oom_retries == 0 and declared:
            floors.append((declared, "oom_retries=0 keeps the declared size"))
        for floor, reason in floors:
            if floor > decision.size:
                decision.step("floor", floor, f"{reason}: raised to {format_memory(floor)}")
        return decision

    def retry(
        self,
        launch: Launch,
        failed_bytes: int,
        retry: int,
        bounds: Bounds,
        resource: Resource = Resource.MEMORY,
    ) -> int:
        """The size of OOM retry number `retry`, from 1. It is larger, unless a ceiling forbids."""
        return retry_size(
            failed_bytes,
            resource.declared(launch.declared) or 0,
            _ceiling(launch.declared, resource, bounds)[0],
            is_last=retry >= launch.declared.oom_retries,
            is_cold=not self._books[resource].track(launch.declared.task),
            least=self.decide(launch, resource, bounds).size,
        )

    def _from_history(
        self, decision: Decision, launch: Launch, resource: Resource, default: int
    ) -> None:
        book, declared = self._books[resource], resource.declared(launch.declared)
        track, guess = book.track(launch.declared.task), declared or default
        others, risk = book.others(launch.declared.task), self._risk
        preamble = list(decision.steps)
        if len(track):
            edits = book.lenders().edits() if track.is_newly_edited(launch.fingerprint) else None
            self._cascade.run(decision, track.forecast(launch, risk, edits), launch, resource)
        elif others and guess and not track.is_unmeasured:
            tokens = self.embeddings[TOKENS].get(launch.fingerprint or "")
            forecast = book.lenders().forecast(launch, tokens, declared, guess, risk)
            self._cascade.run(decision, forecast, launch, resource)
        is_thin = len(track) < MIN_SAMPLES and others < MIN_TASKS
        # Thin evidence of its own may raise a task's size, but not lower it.
        if not decision.forecast or (is_thin and (decision.size <= guess or not len(track))):
            decision.basis, decision.route = "declared" if declared else "default", "declared"
            decision.steps = preamble
            stands = f"the {decision.basis} {format_memory(guess)} stands"
            text = f"not enough data ({len(track)} of {MIN_SAMPLES} samples), so "
            decision.step("request", guess, text + (stands if guess else "none is reserved"))


def _ceiling(declared: Declaration, resource: Resource, bounds: Bounds) -> tuple[int | None, str]:
    if resource is Resource.GPU_MEMORY:
        size = bounds.device_bytes and bounds.device_bytes * math.ceil(declared.gpus)
        return size or None, "the memory of its devices"
    ceiling = bounds.ceiling_for(declared)
    return ceiling, "max_memory" if ceiling == declared.max_memory_bytes else "the budget"
