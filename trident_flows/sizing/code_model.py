"""Predicts a peak from a task's code, its owner and its requests: a linear head per resource."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from trident_flows.model.records import Launch
from trident_flows.sizing.curve import Vector

# No prediction leaves this range of logarithms, 1Mi to 16Ti, whatever the features.
_SANE = (20 * math.log(2), 44 * math.log(2))


def figures(launch: Launch) -> list[float]:
    """Logarithms of the input size and the requests. NaN where there is none."""
    declared = launch.declared
    values = [launch.input_bytes, declared.memory_bytes, declared.gpu_memory_bytes]
    return [math.log(v) if v else math.nan for v in (*values, declared.cpus, declared.gpus)]


class Features:
    """Turns a launch into a row: embedding, embedding times input size, figures and owner."""

    def __init__(
        self, centre: Vector, radius: float, means: Vector, scales: Vector, owners: Sequence[str]
    ) -> None:
        self.centre, self.radius = centre, radius
        self._means, self._scales, self._owners = means, scales, list(owners)

    def context(self, launch: Launch) -> Vector:
        """The part of the row that is not code. It starts with the input size."""
        standard = np.clip((np.array(figures(launch)) - self._means) / self._scales, -4, 4)
        unknown = np.isnan(standard)
        owner = [launch.declared.owner == name for name in self._owners]
        return np.concatenate([np.where(unknown, 0, standard), unknown, owner])

    def row(self, launch: Launch, embedding: Vector | None) -> Vector:
        context = self.context(launch)
        code = np.zeros(len(self.centre))
        if embedding is not None and len(code):  # It is empty if training saw no source.
            code = (embedding - self.centre) / self.radius
        return np.concatenate([code, code * context[0] / 2, context])

    def to_data(self) -> list[Any]:
        means, scales = self._means.tolist(), self._scales.tolist()
        return [self.centre.tolist(), self.radius, means, scales, self._owners]

    @classmethod
    def from_data(cls, data: list[Any]) -> Self:
        centre, radius, means, scales, owners = data
        return cls(np.array(centre, float), radius, np.array(means), np.array(scales), owners)


def predict(head: Vector, row: Vector) -> float:
    """The logarithm of the peak. A head's last weight is its intercept."""
    return min(max(float(head[:-1] @ row + head[-1]), _SANE[0]), _SANE[1])
