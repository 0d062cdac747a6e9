"""Shows progress on standard error: bars on a terminal, and a few lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from trident_flows.model.progress import Progress

LOG_EVERY_S = 30.0


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Log()
        return
    columns = [
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    ]
    with rich.progress.Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        bar = bars.add_task("Reading", total=None)
        yield lambda stage, done, total: bars.update(
            bar, description=stage, completed=done, total=total
        )


class _Log:
    def __init__(self) -> None:
        self._stage, self._next = "", 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage or time.monotonic() > self._next:
            count = f"{done:,} of {total:,}" if stage == self._stage else f"{total:,} to do"
            print(f"{stage}: {count}", file=sys.stderr, flush=True)
            self._stage, self._next = stage, time.monotonic() + LOG_EVERY_S
