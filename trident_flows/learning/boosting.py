"""Fits the gate and the fusion weight with scikit-learn, and picks the gate's threshold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

from trident_flows.backtest.replay import CLOSE_ENOUGH
from trident_flows.sizing.curve import Vector
from trident_flows.sizing.fusion import Case, Fusion
from trident_flows.sizing.trees import Tree, Trees

# From always skipping the code model to never. A tie goes to the first, which is the cheapest.
THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.9, 1.01)
_SETTINGS = {"n_estimators": 60, "max_depth": 2, "min_samples_leaf": 5, "random_state": 0}


class Contest(NamedTuple):
    """One job: what history said, what the code model said, and the truth."""

    case: Case
    code_bytes: float
    peak_bytes: float
    # What errors are a share of.
    scale: float

    def error(self, predicted: float) -> float:
        return abs(predicted - self.peak_bytes) / self.scale


def fit_fusion(
    head: Vector, errors: Vector, train: Sequence[Contest], validation: Sequence[Contest]
) -> Fusion:
    fusion = Fusion(head, errors, _fit_gate(train), 0.0, _fit_weight(train))
    options = [replace(fusion, threshold=threshold) for threshold in THRESHOLDS]
    return min(options, key=lambda option: total_error(option, validation))


def total_error(fusion: Fusion | None, contests: Sequence[Contest]) -> float:
    """Without a fusion, that of history alone."""
    return sum(
        c.error(c.case.history_bytes)
        if fusion is None or fusion.bypasses(c.case)
        else c.error(fusion.fuse(c.case, c.code_bytes)[-1])
        for c in contests
    )


def _fit_gate(contests: Sequence[Contest]) -> Trees:
    """History is good enough where it is close to the truth, and no worse than the model."""
    same = [contest for contest in contests if contest.case.is_same_code]
    labels = [
        c.error(c.case.history_bytes) <= min(CLOSE_ENOUGH, c.error(c.code_bytes)) for c in same
    ]
    if len(set(labels)) < 2:
        return Trees(math.log((sum(labels) + 1) / (len(labels) - sum(labels) + 1)))
    rows = [contest.case.features for contest in same]
    gate = GradientBoostingClassifier(**_SETTINGS).fit(rows, labels)
    return export(gate, rows[0], gate.decision_function(rows[:1])[0])


def _fit_weight(contests: Sequence[Contest]) -> Trees:
    """Towards the weight that would have been right, the more so the more the two disagreed."""
    rows, best, stakes = [], [], []
    for case, code, peak, scale in contests:
        if abs(gap := math.log(code / case.history_bytes)) > 1e-6:
            rows.append(case.with_code(code))
            best.append(min(1.0, max(0.0, math.log(peak / case.history_bytes) / gap)))
            stakes.append(abs(code - case.history_bytes) / scale)
    if len(rows) < 2:
        return Trees(0.0)
    weight = GradientBoostingRegressor(**_SETTINGS).fit(rows, best, sample_weight=stakes)
    return export(weight, rows[0], weight.predict(rows[:1])[0])


def export(boosted: Any, row: Sequence[float], score: float) -> Trees:
    """`score` is what scikit-learn gives for `row`, which fixes the starting value."""

    def node(tree: Any, index: int) -> Tree:
        if tree.children_left[index] < 0:
            return float(boosted.learning_rate * tree.value[index, 0, 0])
        sides = (node(tree, side[index]) for side in (tree.children_left, tree.children_right))
        return [int(tree.feature[index]), float(tree.threshold[index]), *sides]

    trees = [node(estimator.tree_, 0) for estimator in np.ravel(boosted.estimators_)]
    return Trees(float(score) - Trees(0.0, trees).score(row), trees)
