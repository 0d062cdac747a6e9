"""Makes threads wait their turn at the budget. `admission` decides; this does the waiting."""

import math
import threading
import time
from collections.abc import Callable, Mapping

from trident_flows.model.errors import InfeasiblePlanError, TridentError
from trident_flows.model.units import format_memory
from trident_flows.planning.problem import Pool
from trident_flows.workers import admission
from trident_flows.workers.admission import Ticket

PLACE_HELD_S = 2.0


class RunStoppedError(TridentError):
    """The run is ending, so this attempt will not start or finish."""


class Dispatcher:
    def __init__(self, pool: Pool, replicas: Callable[[], Mapping[str, int]]) -> None:
        self._pool = pool
        self._replicas = replicas
        self.lock = threading.RLock()
        self.waiting: dict[Ticket, threading.Event] = {}
        self.running: list[Ticket] = []
        self._is_refused: Callable[[Ticket], bool] = lambda ticket: False
        self._expected: dict[int, float] = {}
        self.most_reserved_bytes = 0
        self.most_running: dict[str, int] = {}

    def expect(self, order: int) -> None:
        """Hold this place in line for a moment, so that racing threads keep their order."""
        with self.lock:
            self._expected[order] = time.monotonic() + PLACE_HELD_S

    def stop_expecting(self, order: int) -> None:
        with self.lock:
            if self._expected.pop(order, None):
                self.dispatch()

    def acquire(self, ticket: Ticket) -> None:
        """Return once the ticket's resources are reserved."""
        turn = threading.Event()
        with self.lock:
            ticket.queued = time.monotonic()
            self._expected.pop(ticket.order, None)
            self.waiting[ticket] = turn
            self.dispatch()
        turn.wait()
        if not ticket.need.memory_bytes:
            budget = format_memory(self._pool.memory_bytes)
            raise InfeasiblePlanError(
                f"infeasible: the tasks that wait for {ticket.task!r} use all of the {budget} "
                "memory budget; raise it, or nest tasks less deeply"
            )
        with self.lock:
            if ticket not in self.running:
                raise RunStoppedError(f"the run ended before {ticket.task} could start")

    def release(self, ticket: Ticket) -> None:
        with self.lock:
            if ticket in self.running:
                self.running.remove(ticket)
                self.dispatch()

    def refuse(self, which: Callable[[Ticket], bool]) -> None:
        """From now on, turn these tickets away."""
        with self.lock:
            self._is_refused = which
            self.dispatch()

    def dispatch(self) -> None:
        with self.lock:
            for ticket in [ticket for ticket in self.waiting if self._is_refused(ticket)]:
                self.waiting.pop(ticket).set()
            now = time.monotonic()
            held = min((o for o, until in self._expected.items() if until > now), default=math.inf)
            line = [ticket for ticket in self.waiting if ticket.order < held or ticket.depth]
            for ticket in admission.admit(line, self.running, self._pool, self._replicas(), now):
                self._start(ticket)
                reserved = sum(other.need.memory_bytes for other in self.running)
                self.most_reserved_bytes = max(self.most_reserved_bytes, reserved)
            if squeezed := admission.unstick(self.waiting, self.running, self._pool):
                squeezed.started = now
                self._start(squeezed)

    def _start(self, ticket: Ticket) -> None:
        if ticket.need.memory_bytes:
            self.running.append(ticket)
            count = sum(other.task == ticket.task for other in self.running)
            self.most_running[ticket.task] = max(count, self.most_running.get(ticket.task, 0))
        self.waiting.pop(ticket).set()
