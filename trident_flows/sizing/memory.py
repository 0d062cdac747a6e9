"""A safe size from a set of measured peaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trident_flows.model.records import Attempt
from trident_flows.model.units import MIB, format_memory
from trident_flows.sizing.curve import fit_curve

# The margin over the worst peak seen: 10%, and more while few have been seen.
MARGIN = 0.10
THIN_MARGIN = 0.20
MIN_MARGIN_BYTES = 16 * MIB
# Added for each doubling of the input past the largest seen.
EXTRAPOLATION_MARGIN = 0.15
MAX_EXTRAPOLATION_MARGIN = 0.45


@dataclass(frozen=True)
class Estimate:
    size: float
    reasons: tuple[str, ...]
    extrapolated: bool = False


class Envelope:
    """The least curve over input size that covers every peak. None is dropped as an outlier."""

    def __init__(self, samples: Sequence[Attempt]) -> None:
        peaks = np.array([sample.peak_memory_bytes or 1 for sample in samples], dtype=float)
        known = np.array([sample.input_bytes is not None for sample in samples])
        inputs = np.array([sample.input_bytes or 0 for sample in samples], dtype=float)[known]
        self.count = len(samples)
        self.highest = float(peaks.max())
        self._lowest = float(peaks.min())
        self._largest = float(inputs.max()) if known.any() else None
        self._smallest = float(inputs.min()) if known.any() else 0.0
        self._baseline = min(sample.baseline_memory_bytes or 0 for sample in samples)
        self._curve = fit_curve(inputs, peaks[known])
        if self._curve:
            self._lift = float((peaks[known] / self._curve.over(inputs)).max())

    def estimate(self, input_bytes: int | None) -> Estimate:
        peak, reason = self._peak(input_bytes)
        margin = MARGIN + THIN_MARGIN / math.sqrt(self.count)
        size = peak + max(peak * margin, MIN_MARGIN_BYTES)
        reasons = [reason, f"a margin for {self.count} sample(s) makes it {format_memory(size)}"]
        if input_bytes is None or self._largest is None or input_bytes <= self._largest:
            return Estimate(size, tuple(reasons))
        doublings = math.log2(input_bytes / max(self._largest, 1.0))
        size *= 1 + min(EXTRAPOLATION_MARGIN * doublings, MAX_EXTRAPOLATION_MARGIN)
        reasons.append(
            f"extrapolated: the input, {format_memory(input_bytes)}, is larger than any seen "
            f"({format_memory(self._largest)}), which widens it to {format_memory(size)}"
        )
        return Estimate(size, tuple(reasons), extrapolated=True)

    def _peak(self, input_bytes: int | None) -> tuple[float, str]:
        highest = f"the highest peak was {format_memory(self.highest)}"
        if input_bytes is None or self._largest is None:
            return self.highest, highest
        if self._curve:
            # Below the smallest input seen, the line may have flattened out.
            peak = max(self._curve.at(input_bytes) * self._lift, self._lowest)
            return peak, (
                f"peaks follow input size; at {format_memory(input_bytes)} the curve that covers "
                f"them all gives {format_memory(peak)}"
            )
        if input_bytes <= self._largest:
            return self.highest, f"{highest}, and input size does not explain the peaks"
        if self.count >= 3 and self._largest >= 1.5 * self._smallest + 1:
            return self.highest, f"{highest}, and peaks have not followed input size"
        own = max(0.0, self.highest - self._baseline)
        peak = self._baseline + own * input_bytes / max(self._largest, 1.0)
        return peak, (
            f"{highest}; inputs have barely varied, so memory is assumed to grow in step with "
            f"them, to {format_memory(peak)}"
        )
