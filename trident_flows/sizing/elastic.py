"""Notices a task that fills whatever it is granted, such as a JVM or a cache.

Its peak is no need, and a margin on top of it would grow for ever. It looks just like a task that
grows by itself, until its grant is held still: then only one of the two goes on growing.
"""

import numpy as np

from trident_flows.sizing.curve import Vector

# A peak between these multiples of its grant has filled it.
FILLED = (0.6, 1.5)
# The grant must have risen this often, by 2% or more each time, with the peak following.
RISES = 2


def held_grant(peaks: Vector, grants: Vector, is_whole_window: bool) -> float | None:
    """The grant to hold a task at, given successes on like inputs since its last OOM."""
    shares = peaks / grants
    unfilled = np.flatnonzero(~((shares >= FILLED[0]) & (shares <= FILLED[1])))
    if len(unfilled):
        peaks, grants = peaks[unfilled[-1] + 1 :], grants[unfilled[-1] + 1 :]
    if len(grants) <= RISES:
        return None
    changes = np.flatnonzero(grants[1:] != grants[:-1]) + 1
    if not len(changes):  # The rises that led to a hold may have left the window.
        return float(grants[-1]) if is_whole_window and not len(unfilled) else None
    if len(changes) < RISES:
        return None
    rises = changes[-RISES:]
    grant_growth, peak_growth = (np.log(v[rises] / v[rises - 1]) for v in (grants, peaks))
    follows = (peak_growth > grant_growth / 2) & (peak_growth < 2 * grant_growth)
    if grant_growth.min() < 0.02 or not follows.all():
        return None
    held = len(peaks) - 1 - rises[-1]
    if held and np.log(peaks[-1] / peaks[rises[-1]]) > held * peak_growth.min() / 2:
        return None
    return float(grants[-1])
