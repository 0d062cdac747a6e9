"""Decides which attempts to stop so that a shared memory budget holds."""

from collections.abc import Sequence
from typing import NamedTuple

# We act this many samples before the budget would be passed at the present rate of growth.
LOOKAHEAD = 3
HEADROOM = 0.01


class Usage(NamedTuple):
    id: str
    used: int
    reserved: int
    # Bytes gained since the last sample.
    growth: int
    can_be_rerun: bool


def victims(usages: Sequence[Usage], budget: int) -> list[str]:
    """An attempt within its reservation is never one. Nor is any while the budget is safe."""
    # Those that we may rerun go first; among them, the furthest over.
    over = [usage for usage in usages if usage.used > usage.reserved]
    over.sort(key=lambda usage: (not usage.can_be_rerun, usage.reserved - usage.used))
    expected = sum(usage.used + LOOKAHEAD * usage.growth for usage in usages)
    used = sum(usage.used for usage in usages)
    chosen = []
    for usage in over:
        # Stopping on a forecast is cheap only if the attempt gets another try.
        if expected <= budget * (1 - HEADROOM) or not (usage.can_be_rerun or used > budget):
            break
        chosen.append(usage.id)
        expected -= usage.used + LOOKAHEAD * usage.growth
        used -= usage.used
    return chosen
