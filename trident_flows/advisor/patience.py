"""Uses the store from a task's own process, and gives up on one that hangs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from trident_flows.history.location import Location
from trident_flows.model.errors import StoreError
from trident_flows.profiling import proc

T = TypeVar("T")

STALLED_S = 8.0
# Less of a core than this is waiting, not working.
WORKING = 0.02
# Where a thread's CPU time cannot be read.
LONGEST_S = 30.0


def unless_stalled(store: Location, work: Callable[[], T]) -> T:
    """Raises `StoreError` once `work` has only waited for `STALLED_S`, and leaves it behind.

    Time that it spends computing is not held against it, so a busy machine is not taken for a hang.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="trident-history", daemon=True)
    thread.start()
    cpu_s, since = 0.0, time.monotonic()
    while not wait([future], 0.25).done:
        if (now_s := _busy_seconds(thread)) > cpu_s + WORKING * STALLED_S:
            cpu_s, since = now_s, time.monotonic()
        if time.monotonic() > since + (STALLED_S if now_s else LONGEST_S):
            raise StoreError(f"{store} did not answer in {STALLED_S:g} s")
    return future.result()


def _busy_seconds(thread: threading.Thread) -> float:
    """On a core, or queued for one."""
    figures = proc.read(f"/proc/self/task/{thread.native_id}/schedstat").split()
    return sum(map(int, figures[:2])) / 1e9
