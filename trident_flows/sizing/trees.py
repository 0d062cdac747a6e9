"""A fitted gradient-boosted model as plain numbers: stored without pickle, run without sklearn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# A leaf's value, or [feature, threshold, tree if at most, tree if above].
Tree = Any


class Trees(NamedTuple):
    start: float
    trees: Sequence[Tree] = ()

    def score(self, features: Sequence[float]) -> float:
        total = self.start
        for node in self.trees:
            while type(node) is list:
                node = node[2] if features[node[0]] <= node[1] else node[3]
            total += node
        return total
