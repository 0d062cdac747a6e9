"""Heavy-tailed items, workers of unequal speed, and the ways of sharing them out that we face."""

import heapq
from dataclasses import dataclass

import numpy as np

# The worker that slows down keeps this share of its speed.
SLOWED = 0.25


@dataclass
class Workload:
    # What every policy is told, and the seconds that each item really takes at speed 1.
    sizes: np.ndarray
    costs: np.ndarray
    speeds: np.ndarray
    slowing: np.ndarray
    slows_at: float

    def seconds(self, worker, began, cost):
        speed = self.speeds[worker]
        fast = np.clip((self.slows_at - began) * speed, 0, cost) if self.slowing[worker] else cost
        return float(fast / speed + (cost - fast) / (speed * SLOWED))

    def lower_bound(self, is_split=False):
        """All workers busy to the end; and the longest item, on the best worker for it."""
        later = np.where(self.slowing, SLOWED, 1) @ self.speeds
        shared = self.slows_at + (self.costs.sum() - self.slows_at * self.speeds.sum()) / later
        longest = min(self.seconds(n, 0, self.costs.max()) for n in range(len(self.speeds)))
        return shared if is_split else max(shared, longest)


def make(seed, workers, items, seconds, is_capped=True):
    """Pareto sizes of shape 1.5, which predict costs to about 25%. Speeds differ fourfold.

    Capped, no size is more than half of a worker's fair share. The fastest twentieth of the
    workers, or the fastest one, slows down halfway through.
    """
    draw = np.random.default_rng(seed)
    sizes = draw.pareto(1.5, items) + 1
    sizes = np.minimum(sizes, 1.5 * items / workers) if is_capped else sizes
    speeds = draw.permutation(np.geomspace(0.5, 2, workers))
    costs = sizes * draw.lognormal(0, 0.25, items)
    costs *= seconds * speeds.sum() / costs.sum()
    slowing = speeds >= np.sort(speeds)[-max(1, workers // 20)]
    return Workload(sizes * 1e6, costs, speeds, slowing, seconds / 2)


def equal_chunks(load):
    """One for each worker. Each peer gives queues by worker, or one queue that all pull from."""
    return [[ids] for ids in np.array_split(np.arange(len(load.sizes)), len(load.speeds))], []


def equal_chunks_pulled(load):
    return [], np.array_split(np.arange(len(load.sizes)), 8 * len(load.speeds))


def longest_first(load):
    """Planned beforehand, with the workers' true starting speeds, which we are not told."""
    ends, queues = np.zeros(len(load.speeds)), [[] for _ in load.speeds]
    for item in np.argsort(-load.sizes):
        worker = (ends + load.sizes[item] / load.speeds).argmin()
        ends[worker] += load.sizes[item] / load.speeds[worker]
        queues[worker].append(item)
    return [[np.array(ids, dtype=int)] for ids in queues], []


def longest_first_pulled(load):
    return [], [np.array([item]) for item in np.argsort(-load.sizes)]


PEERS = {
    "equal chunks": equal_chunks,
    "equal chunks, pulled": equal_chunks_pulled,
    "longest first": longest_first,
    "longest first, pulled": longest_first_pulled,
}


def simulate_peer(load, peer, overhead_s):
    own, shared = peer(load)
    free, shared = [(0.0, worker) for worker in range(len(load.speeds))], iter(shared)
    ends = []
    while free:
        now, worker = heapq.heappop(free)
        ids = own[worker].pop() if own and own[worker] else next(shared, None)
        if ids is None:
            ends.append(now)
        else:
            seconds = load.seconds(worker, now + overhead_s, load.costs[ids].sum())
            heapq.heappush(free, (now + overhead_s + seconds, worker))
    return max(ends)
