"""Cuts all chunks at once, for an orchestrator that must have them before any starts."""

import numpy as np

from trident_flows.balancing.granularity import Overhead
from trident_flows.balancing.vectors import MEMORY, SECONDS, Array, Ids

# An item that takes this many times the usual memory shares chunks only with its like.
HEAVY = 2.0


def cut(loads: Array, slots: int, overhead: Overhead, most_chunks: int) -> list[Ids]:
    """In the order that they should start: the longest first, the heavy spread among the rest."""
    seconds = np.maximum(loads[:, SECONDS], 1e-9)
    is_heavy = (loads[:, MEMORY] > HEAVY * np.median(loads[:, MEMORY])) & (most_chunks > 2)
    groups = [ids for ids in map(np.flatnonzero, (is_heavy, ~is_heavy)) if len(ids)]
    share_s = seconds.sum() / slots
    # Whole rounds, since a last round that is nearly empty takes as long as a full one.
    target_s = overhead.chunk_seconds(share_s)
    target_s = max(target_s, share_s / max(1, share_s // target_s))
    target_s = max(target_s, seconds.sum() / (most_chunks + 1 - len(groups))) * (1 + 1e-9)
    placed: list[tuple[float, Ids]] = []
    for ids in groups:
        ids = ids[np.argsort(-seconds[ids], kind="stable")]
        # An item belongs where its middle falls, and a long one counts as just one chunk.
        lengths = np.minimum(seconds[ids], target_s)
        numbers = (np.cumsum(lengths) - lengths / 2) // target_s
        chunks = np.split(ids, np.flatnonzero(np.diff(numbers)) + 1)
        placed += [(number / len(chunks), chunk) for number, chunk in enumerate(chunks)]
    return [chunk for _, chunk in sorted(placed, key=lambda each: each[0])]


def deal(loads: Array, count: int) -> list[Ids]:
    """Chunks that are alike, for items whose times are not known."""
    order = np.argsort(-loads[:, SECONDS], kind="stable")
    return [order[start::count] for start in range(min(count, len(order)))]
