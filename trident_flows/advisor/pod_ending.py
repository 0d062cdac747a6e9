"""Reads how a pod ended from its status, as the Kubernetes API gives it in JSON."""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from trident_flows.model.errors import SettingError
from trident_flows.model.records import GPU_OOM_ERROR, NEAR_LIMIT, Attempt, Status
from trident_flows.model.units import MAX_BYTES, parse_memory

OOM_KILLED, EVICTED = "OOMKilled", "Evicted"
_SIGKILL = 137
# The kubelet names only the containers that were above their requests.
_OFFENDER = re.compile(r"Container (\S+) was using (\d+[A-Za-z]*)")
_BYTES = ("peak_memory_bytes", "baseline_memory_bytes", "peak_gpu_memory_bytes")
_COUNTS = (*_BYTES, "read_bytes", "written_bytes", "planned_memory_bytes")
_AMOUNTS = ("runtime_s", "cpu_seconds", "cpu_wait_seconds", "planned_cpus")


def end_record(started: Attempt, pod: dict[str, Any], container: str, now: float) -> Attempt | None:
    """`None` while the container runs, or if it never did. `started` may hold sampled peaks."""
    status = pod.get("status") or {}
    ending = _termination(status, container)
    if not ending and status.get("reason") != EVICTED:
        return None
    began, finished = (_time(ending.get(key)) for key in ("startedAt", "finishedAt"))
    began, finished = began or started.started, finished or now
    ended = replace(started, started=began, ended=now, runtime_s=max(0.0, finished - began))
    ended = replace(ended, **_report(ending.get("message")))
    peak, code = ended.peak_memory_bytes or 0, ending.get("exitCode")
    limit = started.memory_limit_bytes or 0
    if code == 0 and status.get("reason") != EVICTED:
        return replace(ended, status=Status.SUCCEEDED, error=None)
    if status.get("reason") == EVICTED:
        return evicted(ended, status.get("message") or "", container)
    if ending.get("reason") == OOM_KILLED or (code == _SIGKILL and peak > NEAR_LIMIT * limit > 0):
        return oom_killed(ended)
    if ended.status_after(ended.error) is Status.OOM:
        return replace(ended, status=Status.OOM)
    status_of = Status.KILLED if (code or 0) > 128 else Status.FAILED
    return replace(ended, status=status_of, error=f"exit code {code}")


def oom_killed(ended: Attempt) -> Attempt:
    peak = max(ended.peak_memory_bytes or 0, ended.memory_limit_bytes or 0)
    return replace(ended, status=Status.OOM, error=OOM_KILLED, peak_memory_bytes=peak or None)


def evicted(ended: Attempt, message: str, container: str) -> Attempt:
    if (used := _evicted_at(message, container)) is None:
        return replace(ended, status=Status.KILLED, error=EVICTED)
    peak = max(ended.peak_memory_bytes or 0, used)
    return replace(ended, status=Status.OOM, error=EVICTED, peak_memory_bytes=peak or None)


def _termination(status: dict[str, Any], container: str) -> dict[str, Any]:
    for each in status.get("containerStatuses") or ():
        if each.get("name") == container:
            return (each.get("state") or {}).get("terminated") or {}
    return {}


def _evicted_at(message: str, container: str) -> int | None:
    """What the container used, or 0 if that is unknown; `None` if its memory was not the cause."""
    if "low on resource: memory" not in message:
        return None
    offenders = dict(_OFFENDER.findall(message))
    if offenders and container not in offenders:
        return None
    with suppress(SettingError):
        return parse_memory(offenders.get(container))
    return 0


def _report(message: str | None) -> dict[str, Any]:
    try:
        return measured(json.loads(message or "")["trident"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}


def measured(sent: Any) -> dict[str, Any]:
    """What Trident measured inside. The pod may send anything, so only numbers are taken."""
    if not isinstance(sent, dict):
        return {}
    found: dict[str, Any] = {
        name: int(value) if name in _COUNTS else float(value)
        for name in (*_COUNTS, *_AMOUNTS)
        if type(value := sent.get(name, "")) in (int, float) and 0 <= value <= MAX_BYTES
    }
    found["peak_method"] = "exact" if sent.get("peak_method") == "exact" else "sampled"
    if sent.get("error") in ("MemoryError", GPU_OOM_ERROR):
        found["error"] = sent["error"]
    return found


def _time(text: str | None) -> float | None:
    with suppress(TypeError, ValueError):
        seconds = datetime.fromisoformat(text or "").timestamp()
        return seconds if math.isfinite(seconds) and seconds > 0 else None
    return None
