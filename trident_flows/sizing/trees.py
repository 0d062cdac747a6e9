"""A fitted gradient-boosted model as plain numbers: stored without pickle, run without sklearn."""

from collections.abc import Sequence
from typing import NamedTuple

# A leaf's value, or [feature, threshold, tree if at most, tree if above].
Tree = float | Sequence["Tree"]


class Trees(NamedTuple):
    start: float
    trees: Sequence[Tree] = ()

    def score(self, features: Sequence[float]) -> float:
        total = self.start
        for tree in self.trees:
            node: object = tree
            while isinstance(node, list | tuple):
                node = node[2] if features[node[0]] <= node[1] else node[3]
            assert isinstance(node, int | float)
            total += node
        return total
