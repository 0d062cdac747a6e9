"""OOMs whose true peak is still unknown. Each is a floor under later sizes."""

import math
from dataclasses import dataclass

from trident_flows.model.records import Attempt
from trident_flows.model.units import round_up_mib
from trident_flows.sizing.resource import Resource

# The floor is twice what failed until an input as large succeeds, then a quarter above it. After
# this many such successes, only what the attempt was seen to use remains.
RETRY_GROWTH = 2.0
MARGIN = 1.25
OUTLIVED_AFTER = 50
MOST_KEPT = 50


def retry_size(
    failed: int, declared: int, ceiling: int | None, is_last: bool, is_cold: bool, least: float = 0
) -> int:
    """Larger than what `failed`, unless the ceiling forbids. A cold task has no history."""
    size = RETRY_GROWTH * failed
    if is_cold:  # A borrowed size may be far off, so go halfway to the request.
        size = max(size, math.sqrt(failed * declared))
    if MARGIN * failed <= declared < size:
        size = declared
    size = max(size, least)
    if is_last:  # It gets all that it may have, so that no task fails for a guess of ours.
        size = ceiling or max(size, declared)
    return min(round_up_mib(size), ceiling or round_up_mib(size))


@dataclass
class Oom:
    ended: float
    failed_bytes: int
    peak_bytes: int
    input_bytes: int | None
    fingerprint: str | None
    successes: int = 0

    def floor(self, input_bytes: int | None) -> float:
        size = self.failed_bytes * (MARGIN if self.successes else RETRY_GROWTH)
        size = self.peak_bytes if self.successes >= OUTLIVED_AFTER else size
        if input_bytes is None or not self.input_bytes:
            return size
        # An OOM on a large input says little about a small one.
        return size * min(1.0, input_bytes / (0.9 * self.input_bytes))


class Ooms:
    def __init__(self, resource: Resource) -> None:
        self._resource = resource
        self._open: list[Oom] = []

    def add(self, attempt: Attempt, highest_known: int) -> None:
        """With neither a peak nor a limit on record, it needed more than the peaks before it."""
        failed, peak = self._resource.failed_at(attempt), self._resource.peak(attempt) or 0
        failed = failed or highest_known
        self._open.append(Oom(attempt.time, failed, peak, attempt.input_bytes, attempt.fingerprint))
        if len(self._open) > MOST_KEPT:
            self._open.remove(min(self._open, key=lambda oom: oom.floor(None)))

    def succeeded(self, attempt: Attempt) -> None:
        """A success that used more, on no larger an input, is the peak that the OOM hid."""
        peak, size = self._resource.peak(attempt) or 0, attempt.input_bytes
        unexplained = []
        for oom in self._open:
            oom.successes += size is None or size >= 0.9 * (oom.input_bytes or 0)
            is_larger = size is not None and size > 1.1 * (oom.input_bytes or size)
            if peak < oom.failed_bytes or is_larger:
                unexplained.append(oom)
        self._open = unexplained

    def forget_before(self, time: float) -> None:
        self._open = [oom for oom in self._open if oom.ended >= time]

    def worst(self, input_bytes: int | None, only_fingerprint: str | None) -> Oom | None:
        relevant = (oom for oom in self._open if only_fingerprint in (None, oom.fingerprint))
        return max(relevant, key=lambda oom: oom.floor(input_bytes), default=None)
