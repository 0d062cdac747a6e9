"""Puts Airflow's tries to the advisor."""

import threading
import time
from dataclasses import replace
from typing import Any

from airflow_provider import config
from trident_flows.advisor.desk import Desk
from trident_flows.advisor.question import Answer, Question, pinned
from trident_flows.advisor.recorder import recorder_for
from trident_flows.history.location import Location, locate
from trident_flows.model.errors import StoreError

# A task may wait for history longer than the scheduler may.
TASK_DEADLINE_S = 5.0
LOOKUP_AGAIN_S = 30.0


def for_try(
    question: Question, task_run_id: str, try_number: int, max_tries: int, is_hard: bool
) -> Question:
    """Where an OOM costs one of Airflow's tries. `is_hard` if the size will be a limit."""
    launch = question.launch
    declared = replace(launch.declared, oom_retries=max_tries or int(not is_hard))
    return replace(
        question,
        launch=replace(launch, declared=declared),
        retry_of=task_run_id if try_number > 1 else None,
        is_cautious=True,
        is_last_try=try_number > max_tries,
    )


def check_drift_at_exit(instance: Any, task: str) -> None:
    """Once for each task and run, because a check takes a second or two."""
    if (instance.map_index or 0) <= 0:
        recorder_for(locate()).to_advise.add(task)


def ask_in_task(questions: list[Question], pins: list[int | None]) -> list[Answer]:
    with Desk(locate(), TASK_DEADLINE_S) as desk:
        return _ask(desk, questions, pins)


def _ask(desk: Desk, questions: list[Question], pins: list[int | None]) -> list[Answer]:
    pairs = list(zip(questions, pins, strict=True))
    answers = iter(desk.ask([question for question, pin in pairs if not pin]))
    return [pinned(question, pin) if pin else next(answers) for question, pin in pairs]


class SchedulersDesk:
    def __init__(self) -> None:
        self._desk: Desk | None = None
        self._found: Any = None
        self._next_lookup = 0.0

    def ask(self, questions: list[Question], pins: list[int | None]) -> list[Answer]:
        self._desk = self._desk or Desk(self.store(), config.sizing().deadline_s)
        return _ask(self._desk, questions, pins)

    def store(self) -> Location:
        """On a thread, because reading a connection commits this thread's session, or may hang."""
        if not isinstance(self._found, Location) and time.monotonic() > self._next_lookup:
            self._next_lookup = time.monotonic() + LOOKUP_AGAIN_S
            lookup = threading.Thread(target=self._look_up, name="trident-lookup", daemon=True)
            lookup.start()
            lookup.join(config.sizing().deadline_s)
        if not isinstance(self._found, Location):
            raise StoreError(f"the store's connection cannot be read: {self._found or 'timed out'}")
        return self._found

    def _look_up(self) -> None:
        try:
            self._found = locate()
        except Exception as error:
            self._found = error


in_scheduler = SchedulersDesk()
