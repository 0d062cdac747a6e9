"""The one sizing policy. Live tasks, the commands, training and the backtest all ask it."""

import math
from collections import defaultdict
from collections.abc import Mapping

from trident_flows.model.records import (
    DEFAULT_RISK,
    Attempt,
    Bounds,
    Declaration,
    Launch,
    Recommendation,
)
from trident_flows.model.units import format_memory, round_up_mib
from trident_flows.sizing.borrowing import MIN_TASKS, MOST_TASKS, Digest, Lenders
from trident_flows.sizing.cascade import Cascade, Decision
from trident_flows.sizing.cpu import recommend_cpus
from trident_flows.sizing.curve import Vector
from trident_flows.sizing.model import Model
from trident_flows.sizing.ooms import RETRY_GROWTH
from trident_flows.sizing.resource import MIN_BYTES, Resource
from trident_flows.sizing.tokens import TOKENS, token_vector
from trident_flows.sizing.track import MIN_SAMPLES, Track


class Policy:
    """It knows only what it has been told, so it cannot look ahead. Not thread-safe."""

    def __init__(self, risk: float = DEFAULT_RISK, model: Model | None = None) -> None:
        self.model = model or Model()
        # By encoder, then by fingerprint.
        self.embeddings: dict[str, dict[str, Vector]] = defaultdict(dict)
        self._cascade = Cascade(self.model, self.embeddings, risk)
        self._books = {resource: _Book(resource) for resource in Resource}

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

    def digests(self, task: str) -> dict[Resource, Digest]:
        found = {resource: book.track(task).digest() for resource, book in self._books.items()}
        return {resource: digest for resource, digest in found.items() if digest}

    def lend(self, task: str, digests: Mapping[Resource, Digest]) -> None:
        """Let new tasks borrow from one whose attempts are not at hand."""
        for resource, digest in digests.items():
            self._books[resource].lend(task, digest)

    def would_borrow(self, declared: Declaration) -> bool:
        """Whether other tasks have a bearing on this one's size."""
        tracks = (self._books[r].track(declared.task) for r in _resources(declared))
        return any(len(track) < MIN_SAMPLES for track in tracks)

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
        if (held := track.held_grant(launch)) and decision.size > held:
            text = f"it fills whatever it is granted, so it is held at {format_memory(held)}"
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
        decision.size = round_up_mib(decision.size)
        ceiling, name = _ceiling(launch.declared, resource, bounds)
        if ceiling is not None and decision.size > ceiling:
            decision.step("ceiling", ceiling, f"clamped to {name}, {format_memory(ceiling)}")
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
        declared = resource.declared(launch.declared) or 0
        ceiling, _ = _ceiling(launch.declared, resource, bounds)
        size = RETRY_GROWTH * failed_bytes
        if not self._books[resource].track(launch.declared.task):
            # A borrowed size may be far off, so go halfway to the request.
            size = max(size, math.sqrt(failed_bytes * declared))
        if 1.25 * failed_bytes <= declared < size:
            size = declared
        size = max(size, self.decide(launch, resource, bounds).size)
        if retry >= launch.declared.oom_retries:
            # The last try gets all that it may have, so that no task fails for a guess of ours.
            size = ceiling or max(size, declared)
        return min(round_up_mib(size), ceiling or round_up_mib(size))

    def _from_history(
        self, decision: Decision, launch: Launch, resource: Resource, default: int
    ) -> None:
        book, declared = self._books[resource], resource.declared(launch.declared)
        track, guess = book.track(launch.declared.task), declared or default
        others = book.others(launch.declared.task)
        if len(track):
            forecast = track.forecast(launch, self._cascade.risk)
            self._cascade.run(decision, forecast, launch, resource)
        elif others and guess:
            lenders = book.lenders(self.embeddings[TOKENS])
            forecast = lenders.forecast(launch, declared, guess, self._cascade.risk)
            self._cascade.run(decision, forecast, launch, resource)
        is_thin = len(track) < MIN_SAMPLES and others < MIN_TASKS
        if is_thin and (decision.size <= guess or not len(track)):
            decision.basis, decision.route = "declared" if declared else "default", "declared"
            del decision.steps[next((i for i, s in enumerate(decision.steps) if s.size), 99) :]
            stands = (
                f"the {decision.basis} {format_memory(guess)} stands" if guess else "none is set"
            )
            text = f"not enough data ({len(track)} of {MIN_SAMPLES} samples), so {stands}"
            decision.step("request", guess, text)
        elif not decision.steps[-1:]:
            decision.step("request", 0, "it has no history and no declared size, so none is set")


class _Book:
    """Every task's track in one resource, and the digests that new tasks borrow from."""

    def __init__(self, resource: Resource) -> None:
        self._resource = resource
        self._empty = Track(resource)
        self._tracks: dict[str, Track] = {}
        # The latest to run comes last. `None` stands for a digest that is out of date.
        self._digests: dict[str, Digest | None] = {}
        self._lenders: Lenders | None = None

    def track(self, task: str) -> Track:
        return self._tracks.get(task, self._empty)

    def add(self, attempt: Attempt) -> None:
        if attempt.task not in self._tracks:
            self._tracks[attempt.task] = Track(self._resource)
        self._tracks[attempt.task].add(attempt)
        self._changed(attempt.task, None)

    def forget_before(self, task: str, time: float) -> None:
        if task in self._tracks:
            self._tracks[task].forget_before(time)
            self._changed(task, None)

    def lend(self, task: str, digest: Digest) -> None:
        if not self.track(task):
            self._changed(task, digest)

    def others(self, task: str) -> int:
        return len(self._digests) - (task in self._digests)

    def lenders(self, vectors: Mapping[str, Vector]) -> Lenders:
        if self._lenders is None:
            for task, digest in self._digests.items():
                self._digests[task] = digest or self._tracks[task].digest()
            self._lenders = Lenders({t: d for t, d in self._digests.items() if d}, vectors)
        return self._lenders

    def _changed(self, task: str, digest: Digest | None) -> None:
        if digest or self.track(task):
            self._digests.pop(task, None)
            self._digests[task], self._lenders = digest, None
            if len(self._digests) > 2 * MOST_TASKS:
                del self._digests[next(iter(self._digests))]


def ceiling_of(declared: Declaration, bounds: Bounds) -> int | None:
    return min(filter(None, (declared.max_memory_bytes, bounds.ceiling_bytes)), default=None)


def _ceiling(declared: Declaration, resource: Resource, bounds: Bounds) -> tuple[int | None, str]:
    if resource is Resource.GPU_MEMORY:
        size = bounds.device_bytes and bounds.device_bytes * math.ceil(declared.gpus)
        return size or None, "the memory of its devices"
    ceiling = ceiling_of(declared, bounds)
    return ceiling, "max_memory" if ceiling == declared.max_memory_bytes else "the budget"


def _resources(declared: Declaration) -> list[Resource]:
    return list(Resource) if declared.gpus else [Resource.MEMORY]
