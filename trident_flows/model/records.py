"""What is declared, granted and observed about a task. Times are epoch seconds."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

# A killed attempt that was last seen above this share of its limit counts as out of memory.
NEAR_LIMIT = 0.9
# The share of jobs that may hit OOM, unless the user says otherwise.
DEFAULT_RISK = 0.03
# What is watched for drift.
PEAK_MEMORY = "peak_memory"
METRICS = (PEAK_MEMORY, "runtime")
# What torch and CuPy raise when a device is full.
GPU_OOM_ERROR = "OutOfMemoryError"


def has_control_characters(text: str) -> bool:
    """Such text could steer a terminal, and no database takes all of it."""
    return not text.isprintable() and any(
        c < " " or "\x7f" <= c <= "\x9f" or "\ud800" <= c <= "\udfff" for c in text
    )


class Status(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    OOM = "oom"
    KILLED = "killed"
    LOST = "lost"


@dataclass(frozen=True)
class Declaration:
    """What the author of a task asked for."""

    task: str
    memory_bytes: int | None = None
    cpus: float | None = None
    max_memory_bytes: int | None = None
    gpus: float = 0.0
    gpu_memory_bytes: int | None = None
    oom_retries: int = 2
    owner: str | None = None


@dataclass(frozen=True)
class Launch:
    """All that is known of an attempt before it starts."""

    declared: Declaration
    fingerprint: str | None = None
    input_bytes: int | None = None
    pipeline: str | None = None
    # Other attempts of the task that have been sized and have not ended.
    running: int = 0
    at: float | None = None


@dataclass(frozen=True)
class Bounds:
    """What the place of launch allows, and what it gives a task that declares nothing."""

    ceiling_bytes: int | None = None
    default_bytes: int = 512 * 2**20
    # The memory of one device.
    device_bytes: int | None = None


@dataclass(frozen=True)
class Grant:
    """The resources that an attempt may use.

    `applied` is true when Trident reserved them. Otherwise they are the task's declaration or,
    where it has none, what the container or machine offers.
    """

    memory_bytes: int
    cpus: float
    devices: tuple[str, ...] = ()
    gpu_memory_bytes: int | None = None
    applied: bool = False


@dataclass(frozen=True)
class Attempt:
    """One execution of a task. `None` means unknown."""

    id: str
    task: str
    status: Status
    started: float
    ended: float | None = None
    heartbeat: float | None = None
    fingerprint: str | None = None
    origin: str = "python"
    pipeline: str | None = None
    owner: str | None = None
    run_id: str | None = None
    task_run_id: str | None = None
    try_number: int | None = None
    host: str | None = None
    process: str | None = None
    input_bytes: int | None = None
    items: int | None = None
    declared_memory_bytes: int | None = None
    declared_cpus: float | None = None
    declared_gpus: float | None = None
    declared_gpu_memory_bytes: int | None = None
    max_memory_bytes: int | None = None
    oom_retries: int | None = None
    recommended_memory_bytes: int | None = None
    granted_memory_bytes: int | None = None
    granted_cpus: float | None = None
    granted_devices: str | None = None
    granted_gpu_memory_bytes: int | None = None
    memory_limit_bytes: int | None = None
    peak_memory_bytes: int | None = None
    baseline_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    runtime_s: float | None = None
    cpu_seconds: float | None = None
    cpu_wait_seconds: float | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None
    shared_process: bool = False
    # "exact": the kernel's high-water mark. "sampled": a short spike may have been missed.
    peak_method: str | None = None
    # An exception's type or a signal's name. Never a message, which may hold secrets.
    error: str | None = None

    @property
    def time(self) -> float:
        """When the attempt's outcome became known."""
        return self.started if self.ended is None else self.ended

    @property
    def has_own_peak(self) -> bool:
        """Whether the peak is what this task needs to finish, and so may be learnt."""
        return (
            self.status is Status.SUCCEEDED
            and not self.shared_process
            and bool(self.peak_memory_bytes)
        )

    @property
    def ran_out_of_gpu_memory(self) -> bool:
        return (
            self.status is Status.OOM and self.error == GPU_OOM_ERROR and bool(self.declared_gpus)
        )

    def launch(self, running: int = 0) -> Launch:
        return Launch(
            self.declaration(),
            self.fingerprint,
            self.input_bytes,
            self.pipeline,
            running,
            self.started,
        )

    def declaration(self) -> Declaration:
        return Declaration(
            task=self.task,
            memory_bytes=self.declared_memory_bytes,
            cpus=self.declared_cpus,
            max_memory_bytes=self.max_memory_bytes,
            gpus=self.declared_gpus or 0.0,
            gpu_memory_bytes=self.declared_gpu_memory_bytes,
            owner=self.owner,
            oom_retries=Declaration.oom_retries if self.oom_retries is None else self.oom_retries,
        )


@dataclass(frozen=True)
class Source:
    """A task's code and its helpers, with secrets redacted."""

    fingerprint: str
    text: str


@dataclass(frozen=True)
class Heartbeat:
    """A look at an attempt from outside. It has a `status` once the process is gone."""

    id: str
    at: float
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    status: Status | None = None


@dataclass(frozen=True)
class Alarm:
    """A lasting change in a metric that input size does not explain."""

    task: str
    metric: str
    direction: str
    started: float
    detected: float
    # The level since `started`, over the level expected from the runs before it.
    ratio: float

    def describe(self) -> str:
        metric = self.metric.replace("_", " ")
        return f"{self.task}: {metric} went {self.direction}, to {self.ratio:.2f} times its level"


@dataclass(frozen=True)
class Run:
    """One run of a pipeline. `shape` describes its stages, for planning the next run."""

    id: str
    pipeline: str
    started: float
    ended: float
    shape: list[dict[str, Any]] = field(default_factory=list)


class Step(NamedTuple):
    """One step towards a size: what it made of the size, if anything, and why."""

    name: str
    size: int | None
    text: str
    resource: str = "memory"


@dataclass(frozen=True)
class Recommendation:
    """A size, and the steps that led to it."""

    task: str
    memory_bytes: int
    cpus: float
    # What the size rests on: a level of history, "declared" or "default".
    basis: str
    samples: int
    extrapolated: bool
    reasons: tuple[str, ...]
    # "declared", "history" (no model), "bypass" (the gate skipped it) or "fusion".
    route: str = "declared"
    predicted_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    predicted_gpu_memory_bytes: int | None = None
    steps: tuple[Step, ...] = ()
