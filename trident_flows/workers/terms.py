"""How an attempt differs when it runs a chunk of a fan-out's items."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trident_flows.profiling.channel import Payload

# The kind of message in which a worker sends one item's outcome.
ITEM = "item"


@dataclass
class Terms:
    """A chunk is not rerun after an OOM, because some of its items are done."""

    # Of its largest item, since that is what its memory follows.
    input_bytes: int | None
    items: int
    on_item: Callable[[Any, Payload], None]
    at_least_bytes: int = 0
    pool: str | None = None
    # Set by the launcher: how long it waited for room, and what it had when it ran out.
    waited_s: float = 0.0
    failed_at_bytes: int = 0
    # The items that it has run so far.
    done: int = 0

    def hear(self, body: Any, payload: Payload) -> None:
        self.done += 1
        self.on_item(body, payload)
