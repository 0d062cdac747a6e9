"""Emulated pipelines: a parser, then two stages that sleep on eight logical GPUs.

Ray, its object store, the processes and their memory are real. The service times are not.
"""

import math
import mmap
import os
import signal
import time
from dataclasses import dataclass

import numpy as np
import psutil

MIB = 2**20
GPUS, CPUS, STORE_BYTES = 8, 16, 500 * MIB
LOAD_S = 2.0
# An actor of a batched stage is padded to the first, and dies above the second.
IDLE_BYTES, LIMIT_BYTES = 192 * MIB, 288 * MIB
BATCHES = (1, 64)


@dataclass(frozen=True)
class Phase:
    blocks: int
    # Seconds for a block in the first stage.
    first_s: float
    # The second stage takes `batch_s` for each batch and `row_s` for each row.
    row_s: float
    batch_s: float = 0.0
    rows: int = 1
    row_bytes: int = 4 * MIB
    memory_per_row: int = 0

    def second_s(self, batch):
        return math.ceil(self.rows / batch) * self.batch_s + self.rows * self.row_s

    def largest_batch(self):
        return min(self.rows, (LIMIT_BYTES - IDLE_BYTES) // max(1, self.memory_per_row))

    def seconds(self, first, batch):
        return self.blocks * max(self.first_s / first, self.second_s(batch) / (GPUS - first))


WORKLOADS = {
    "swap": [Phase(250, 1.2, 0.2), Phase(250, 0.2, 1.2)],
    "swap-tiny": [Phase(250, 1.2, 0.2, row_bytes=8), Phase(250, 0.2, 1.2, row_bytes=8)],
    "steady": [Phase(400, 0.9, 0.3)],
    "documents": [
        Phase(200, 1.0, 0.004, 0.12, 64, 4 * 1024, 3 * MIB // 4),
        Phase(200, 0.5, 0.010, 0.12, 64, 16 * 1024, 4 * MIB),
        Phase(130, 0.3, 0.018, 0.12, 64, 64 * 1024, 11 * MIB),
    ],
}


def is_batched(phases):
    return phases[0].rows > 1


def optimum_s(phases):
    """Each phase on its best split and batch size, with changes that cost nothing."""
    return sum(min(p.seconds(n, p.largest_batch()) for n in range(1, GPUS)) for p in phases)


def best_static(phases):
    """The first stage's GPUs, the largest batch that is always safe, and the seconds they take."""
    batch = min(phase.largest_batch() for phase in phases)
    seconds, first = min((sum(p.seconds(n, batch) for p in phases), n) for n in range(1, GPUS))
    return first, batch, seconds


def parse(batch, phases):
    [block] = batch["id"]
    number = int(np.searchsorted(np.cumsum([p.blocks for p in phases]), block, side="right"))
    phase = phases[number]
    return {
        "id": block * 64 + np.arange(phase.rows),
        "phase": np.full(phase.rows, number),
        "data": np.zeros((phase.rows, phase.row_bytes), dtype=np.uint8),
    }


def _own_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _hold(size):
    held = mmap.mmap(-1, max(size, 4096), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    held.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(held, dtype=np.uint8)[::4096] = 1
    return held


class First:
    def __init__(self, phases):
        self.phases = phases
        time.sleep(LOAD_S)

    def __call__(self, batch):
        time.sleep(self.phases[batch["phase"][0]].first_s)
        return batch


class Second:
    def __init__(self, phases, kills):
        self.phases, self.kills, self.padding = phases, kills, None
        time.sleep(LOAD_S)

    def __call__(self, batch):
        began, phase, rows = time.monotonic(), self.phases[batch["phase"][0]], len(batch["id"])
        if phase.memory_per_row:
            self.padding = self.padding or _hold(IDLE_BYTES - _own_bytes())
            held = _hold(rows * phase.memory_per_row)
            if _own_bytes() > LIMIT_BYTES:
                with open(self.kills, "a") as log:
                    print(batch["phase"][0], batch["id"][0] // 64, rows, file=log)
                time.sleep(0.25)  # As long as Ray's memory monitor may take.
                os.kill(os.getpid(), signal.SIGKILL)
            del held
        time.sleep(max(0.0, began + phase.batch_s + rows * phase.row_s - time.monotonic()))
        return {"id": batch["id"]}


def pipeline(phases, policy, kills):
    import ray.data
    from ray.data import ActorPoolStrategy

    first, batch, _ = best_static(phases)
    sizes = [{"size": first}, {"size": GPUS - first}]
    if policy != "static":
        sizes = [{"min_size": 1, "max_size": GPUS - 1}] * 2
    blocks = sum(phase.blocks for phase in phases)
    second = {"batch_size": batch, "memory": LIMIT_BYTES} if is_batched(phases) else {}
    return (
        ray.data.range(blocks, override_num_blocks=blocks)
        .map_batches(parse, batch_size=None, fn_args=[phases])
        .map_batches(
            First,
            batch_size=phases[0].rows,
            fn_constructor_args=[phases],
            num_gpus=1,
            compute=ActorPoolStrategy(**sizes[0]),
        )
        .map_batches(
            Second,
            fn_constructor_args=[phases, kills],
            num_gpus=1,
            compute=ActorPoolStrategy(**sizes[1]),
            **{"batch_size": 1} | second,
        )
    )
