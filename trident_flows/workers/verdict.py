"""Tells from what a worker left behind how its attempt ended."""

import signal
import time
from dataclasses import replace

from trident_flows.model.records import NEAR_LIMIT, Attempt, Declaration, Status
from trident_flows.model.units import format_memory
from trident_flows.profiling.board import Sample, Stop
from trident_flows.profiling.proc import signal_name
from trident_flows.workers.launcher import Ending


def judge(started: Attempt, worker: Ending, sample: Sample, kernel_oom: bool) -> Attempt:
    """The end record. A dead worker's peak is what the monitor last saw: a lower bound."""
    now = time.time()
    ended = replace(started, ended=now, runtime_s=now - started.started, peak_method="sampled")
    ended = replace(
        ended,
        peak_memory_bytes=sample.peak_bytes or None,
        peak_gpu_memory_bytes=sample.gpu_peak_bytes or None,
    )
    if worker.report:
        ended = replace(ended, **worker.report.reading.fields(sample))
    if worker.was_interrupted:
        return replace(ended, status=Status.KILLED, error="Interrupted")
    if worker.report:
        error = worker.report.error_type
        return replace(ended, status=started.status_after(error), error=error)
    code = worker.exit_code
    if sample.stopped or kernel_oom:
        return replace(ended, status=Status.OOM, error="SIGKILL")
    if code is None:
        return replace(ended, status=Status.LOST)
    if code >= 0:
        return replace(ended, status=Status.FAILED, error=f"exit code {code}")
    near_limit = sample.current_bytes >= NEAR_LIMIT * (started.memory_limit_bytes or float("inf"))
    status = Status.OOM if code == -signal.SIGKILL and near_limit else Status.KILLED
    return replace(ended, status=status, error=signal_name(-code))


def describe_death(attempt: Attempt, sample: Sample) -> str:
    granted = format_memory(attempt.granted_memory_bytes or 0)
    used = format_memory(attempt.peak_memory_bytes or 0)
    if attempt.ran_out_of_gpu_memory:
        reserved = format_memory(attempt.granted_gpu_memory_bytes or 0)
        return f"{attempt.task} ran out of GPU memory, with {reserved} reserved"
    if attempt.status is Status.OOM:
        cause = {
            Stop.LIMIT: "it passed its limit",
            Stop.BUDGET: "it threatened the budget",
            Stop.NO: "it raised MemoryError" if attempt.error == "MemoryError" else "it was killed",
        }[Stop(sample.stopped)]
        return f"{attempt.task} ran out of memory: {cause} at {used}, with {granted} reserved"
    how = {Status.KILLED: f"was killed by {attempt.error}", Status.LOST: "vanished"}
    ending = how.get(attempt.status, f"ended with {attempt.error} and no result")
    return f"the process of {attempt.task} {ending}, having used {used} of the {granted} reserved"


def why_no_retry(declared: Declaration, ceiling: int, otherwise: str) -> str:
    """`otherwise` is the fix where the ceiling is not the task's own."""
    if declared.oom_retries == 0:
        return "oom_retries=0 forbids a retry"
    fix = "raise max_memory" if ceiling == declared.max_memory_bytes else otherwise
    return f"it may have no more than {format_memory(ceiling)}, so {fix}"
