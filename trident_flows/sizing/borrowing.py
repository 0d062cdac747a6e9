"""The odds for a task with no history, from what other tasks needed.

Each circle of tasks (all, the same owner or pipeline, similar code) refines the one around it.
A circle of n tasks leaves one part in n + 1 to the chance that the newcomer is like none of them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trident_flows.model.records import DEFAULT_RISK, Launch
from trident_flows.model.units import format_memory
from trident_flows.sizing.curve import Curve, Vector
from trident_flows.sizing.experts import consult
from trident_flows.sizing.forecast import Forecast, Level
from trident_flows.sizing.odds import Odds, Part, Points, Terms, scaled
from trident_flows.sizing.resource import MIN_BYTES

# Only this many tasks, the latest to run, are borrowed from.
MOST_TASKS = 200
MIN_TASKS = 3
SIMILAR_FROM, MOST_SIMILAR = 0.6, 5

# A newcomer that passes every other task does so by this much, plus half of their spread.
SURPRISE_BLUR = 0.8
# New tasks are few and their guesses waste the most, so one job may take many times the risk.
PRICE = 1.0
MAX_CHANCE = 0.6
# Jobs of one new task fail together. This many running, plus 1% of all jobs so far, halve the
# chance that the next may take.
CROWD = 10


class Digest(NamedTuple):
    """All that other tasks learn from a task. It is stored, so fields may only be appended."""

    ended: float
    usual_bytes: float
    highest_bytes: float
    declared_bytes: int | None
    runtime_s: float
    jobs: int
    # How often it ran out of a borrowed size.
    cold_ooms: int
    fingerprint: str | None
    owner: str | None
    pipeline: str | None
    curve: Curve | None


class Lenders:
    """`vectors` holds the token features of the fingerprints whose source is known."""

    def __init__(self, digests: Mapping[str, Digest], vectors: Mapping[str, Vector]) -> None:
        latest = sorted(digests.items(), key=lambda item: item[1].ended)[-MOST_TASKS:]
        self._names = [name for name, _ in latest]
        self._digests = [digest for _, digest in latest]
        columns = np.array([d[:7] for d in self._digests], dtype=float).reshape(-1, 7).T
        self._ended, self._declared = columns[0], columns[3]
        self._sizes = np.log(columns[1:3])
        # Long jobs hold most of the memory-hours.
        self._weights = np.sqrt(columns[4] + 1)
        self._jobs, self._ooms = float(columns[5].sum()), float(columns[6].sum())
        self._setbacks = float(np.minimum(columns[6], 3).sum())
        self._vectors = vectors

    def __len__(self) -> int:
        return len(self._digests)

    def forecast(self, launch: Launch, declared: int | None, default: int, risk: float) -> Forecast:
        """There must be at least one lender."""
        # As shares of the request where both tasks have one; otherwise as they are.
        sizes = self._sizes + np.nan_to_num(np.log((declared or np.nan) / self._declared))
        everyone = list(range(len(self)))
        odds = self._refined([Part(1.0, math.log(declared or default))], everyone, sizes)
        level, circle = Level.OTHERS, everyone
        evidence = f"no history of its own; {len(self)} other task(s)"
        for key, value in (("owner", launch.declared.owner), ("pipeline", launch.pipeline)):
            kin = [i for i in circle if value and getattr(self._digests[i], key) == value]
            if kin:
                odds = self._refined(odds, kin, sizes[:, kin]) if kin != circle else odds
                level, circle = Level.OWNER, kin
                evidence = f"no history of its own; {len(kin)} task(s) of the {key} {value}"
        sizes = sizes[:, circle]
        if similar := self._similar(launch.fingerprint):
            level, circle = Level.SIMILAR, similar
            sizes = np.array([self._at_input(i, launch.input_bytes) for i in similar]).T
            odds = self._refined(odds, similar, sizes)
            names = ", ".join(self._names[i] for i in similar)
            evidence = f"no history of its own; tasks with similar code ({names})"
        notes = [f"by their measure it needs up to {format_memory(math.exp(sizes.max()))}"]
        most = math.log(declared) if declared else max(float(sizes.max()), math.log(default))
        terms = Terms(math.log(MIN_BYTES), most, *self._appetite(launch.running, risk, notes))
        return Forecast(
            level,
            evidence,
            tuple(notes),
            consult(np.exp(np.minimum(sizes[0], most)), self._ended[circle]),
            odds,
            terms,
        )

    def _refined(self, outer: Odds, circle: Sequence[int], sizes: Vector) -> list[Part]:
        points = Points(sizes.ravel(), np.tile(self._weights[circle], 2), 0.05)
        blur = SURPRISE_BLUR + float(sizes[1].std()) / 2
        share = 1 / (len(circle) + 2)
        own = [Part(len(circle) * share, 0.0, points=points), Part(share, float(sizes.max()), blur)]
        return own + scaled(outer, share)

    def _appetite(self, running: int, risk: float, notes: list[str]) -> tuple[float, float]:
        """The price of an OOM, and the highest chance of one."""
        crowd = 1 + running / (CROWD + 0.01 * self._jobs)
        spent = 1 + 0.3 * (self._ooms / (risk * (self._jobs + 200))) ** 2
        boldness = risk / DEFAULT_RISK
        max_chance = MAX_CHANCE * boldness**0.75 / crowd / spent
        # Early on, most jobs are first ones. That excuse wears off as tasks become many.
        if self._setbacks > risk * (self._jobs + 2 * (MOST_TASKS - len(self))):
            notes.append(
                "borrowed sizes have failed too often, so this one covers every other task"
            )
            max_chance = min(max_chance, max(risk / 2, 2 / (len(self) + 2)))
        return PRICE * crowd * spent / boldness, max_chance

    def _similar(self, fingerprint: str | None) -> list[int]:
        if fingerprint is None:
            return []
        same = [i for i, digest in enumerate(self._digests) if digest.fingerprint == fingerprint]
        vector = self._vectors.get(fingerprint)
        if same or vector is None:
            return same[-MOST_SIMILAR:]
        scores = [
            (float(vector @ other), index)
            for index, digest in enumerate(self._digests)
            if (other := self._vectors.get(digest.fingerprint or "")) is not None
        ]
        return sorted(i for score, i in sorted(scores)[-MOST_SIMILAR:] if score >= SIMILAR_FROM)

    def _at_input(self, index: int, input_bytes: int | None) -> Vector:
        """Code that is alike needs alike, whatever each author asked for."""
        curve = self._digests[index].curve
        if curve is None or input_bytes is None:
            return np.asarray(self._sizes[:, index])
        size = math.log(max(curve.at(input_bytes), MIN_BYTES))
        return np.array([size, size + 0.15])
