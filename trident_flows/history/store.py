"""Reads and writes history.

The contract, which tests/core/test_store.py holds both databases to:

- Any number of threads and processes may use a store at once.
- Writing an entry twice equals writing it once.
- An attempt's end record never changes. It replaces whatever was presumed from heartbeats.
- A call that raises `StoreError` has changed nothing, `prune` apart.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import sqlalchemy as sa

from trident_flows.history import retention, spool
from trident_flows.history.database import Database
from trident_flows.history.journal import Entry
from trident_flows.history.location import Location
from trident_flows.history.schema import alarms, attempts, runs, sources, tasks
from trident_flows.model.records import Alarm, Attempt, Heartbeat, Run, Source, Status

if TYPE_CHECKING:
    from trident_flows.history.learnt import Learnt

_BATCH = 2000
_UNFINISHED = (attempts.c.status == "running") | (attempts.c.status == "lost")
# An end record clears the heartbeat, so a row that has one holds at best a presumption.
_NO_END_RECORD = _UNFINISHED | attempts.c.heartbeat.is_not(None)


class Unchecked(NamedTuple):
    task: str
    since: float
    revision: int
    recent_runs: list[Any]


class Store:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._database = Database(location)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.engine.dispose()

    @cached_property
    def learnt(self) -> "Learnt":
        from trident_flows.history.learnt import Learnt  # A courier need not load NumPy.

        return Learnt(self._database)

    def drain(self, wait_s: float = spool.LOCK_WAIT_S) -> None:
        """Take in what this machine's spool holds."""
        with spool.draining(self.location, wait_s) as folders:
            spool.deliver(folders, self)

    def write(self, entries: Sequence[Entry]) -> None:
        """Apply `entries` in one transaction."""
        latest: dict[str, Attempt] = {}
        for entry in entries:
            if isinstance(entry, Attempt):
                known = latest.get(entry.id)
                if known is None or known.status in (Status.RUNNING, Status.LOST):
                    latest[entry.id] = entry
        with self._database.writing() as connection:
            # In one order everywhere, so that PostgreSQL writers cannot deadlock.
            ended = self._put_attempts(connection, [latest[key] for key in sorted(latest)])
            for entry in entries:
                if isinstance(entry, Heartbeat):
                    self._put_heartbeat(connection, entry)
                elif isinstance(entry, Run):
                    connection.execute(
                        self._database.insert(runs).on_conflict_do_nothing(), vars(entry)
                    )
            self._put_sources(connection, [e for e in entries if isinstance(e, Source)])
            self._mark_unchecked(connection, ended)

    def add_new(self, entries: Iterable[Attempt | Source]) -> int:
        """Add the attempts whose ids are new, all or none, and return their number."""
        statement = self._database.insert(attempts).on_conflict_do_nothing()
        statement = statement.returning(attempts.c.task, attempts.c.ended)
        added = 0
        oldest: dict[str, float] = {}
        remaining = iter(entries)
        with self._database.writing() as connection:
            while batch := list(islice(remaining, _BATCH)):
                self._put_sources(connection, [e for e in batch if isinstance(e, Source)])
                rows = [vars(entry) for entry in batch if isinstance(entry, Attempt)]
                for task, ended in connection.execute(statement, rows) if rows else ():
                    added += 1
                    oldest[task] = min(ended, oldest.get(task, ended))
            self._mark_unchecked(connection, list(oldest.items()))
        return added

    def prune(self, before: float, keep: int, dry_run: bool = False) -> retention.Pruned:
        """Task by task, so a failure may leave it partly done."""
        return retention.prune(self._database, before, keep, dry_run)

    def attempts(self, task: str | None = None, last: int | None = None) -> Iterator[Attempt]:
        """Attempts by start, oldest first; with `last`, only that many of the newest."""
        query = sa.select(attempts)
        if task is not None:
            query = query.where(attempts.c.task == task)
        if last is None:
            return self._read(query.order_by(attempts.c.started, attempts.c.id))
        query = query.order_by(attempts.c.started.desc(), attempts.c.id.desc()).limit(last)
        return reversed(list(self._read(query)))

    def finished(
        self,
        task: str,
        *,
        since: float | None = None,
        last: int | None = None,
        statuses: Sequence[Status] = (),
    ) -> list[Attempt]:
        """A task's attempts that ended at or after `since`, by end, oldest first."""
        query = sa.select(attempts).where(attempts.c.task == task, attempts.c.ended.is_not(None))
        if since is not None:
            query = query.where(attempts.c.ended >= since)
        if statuses:
            # The cast keeps SQLite's planner on the (task, ended) index.
            query = query.where(sa.cast(attempts.c.status, sa.Text).in_(map(str, statuses)))
        query = query.order_by(attempts.c.ended.desc(), attempts.c.id.desc()).limit(last)
        return list(self._read(query))[::-1]

    def latest_successes(self, last: int) -> list[Attempt]:
        """Of every task, by start, oldest first."""
        query = sa.select(attempts).where(attempts.c.status == "succeeded")
        query = query.order_by(attempts.c.started.desc(), attempts.c.id.desc()).limit(last)
        return list(self._read(query))[::-1]

    def running(self) -> list[Attempt]:
        return list(self._read(sa.select(attempts).where(attempts.c.status == "running")))

    def fingerprints(self, task: str | None = None) -> set[str]:
        query = sa.select(attempts.c.fingerprint).distinct()
        query = query if task is None else query.where(attempts.c.task == task)
        with self._database.reading() as connection:
            return set(filter(None, connection.scalars(query)))

    def task_names(self) -> list[str]:
        with self._database.reading() as connection:
            return sorted(connection.scalars(sa.select(tasks.c.task)))

    def unchecked(self, only: Collection[str] | None = None) -> Iterator[Unchecked]:
        """The tasks that have attempts not yet checked for drift."""
        pending = tasks.c.unchecked_since.is_not(None)
        with self._database.reading() as connection:
            names = sorted(connection.scalars(sa.select(tasks.c.task).where(pending)))
        for name in names if only is None else set(names).intersection(only):
            with self._database.reading() as connection:
                row = connection.execute(
                    tasks.select().where(pending, tasks.c.task == name)
                ).first()
            if row:
                yield Unchecked(name, row.unchecked_since, row.revision, row.recent_runs or [])

    def digests(self, last: int) -> dict[str, Any]:
        """Of the tasks that ended last, oldest first."""
        query = sa.select(tasks.c.task, tasks.c.digest).where(tasks.c.last_ended.is_not(None))
        query = query.order_by(tasks.c.last_ended.desc(), tasks.c.task).limit(last)
        with self._database.reading() as connection:
            return {row.task: row.digest for row in reversed(connection.execute(query).all())}

    def undigested(self, most: int) -> list[str]:
        pending = tasks.c.last_ended.is_(None) & tasks.c.unchecked_since.is_not(None)
        with self._database.reading() as connection:
            return list(connection.scalars(sa.select(tasks.c.task).where(pending).limit(most)))

    def save_check(
        self,
        check: Unchecked,
        found: Sequence[Alarm],
        digest: Mapping[str, Any] | None = None,
        last_ended: float | None = None,
    ) -> None:
        """Replace the task's alarms from `check.since` on, unless it was written to meanwhile."""
        task, since = check.task, check.since
        with self._database.writing() as connection:
            update = tasks.update().where(tasks.c.task == task, tasks.c.revision == check.revision)
            update = update.values(unchecked_since=None, recent_runs=check.recent_runs)
            update = update.values(digest=digest, last_ended=last_ended)
            if not connection.execute(update).rowcount:
                return
            outdated = (alarms.c.task == task) & (alarms.c.detected >= since)
            connection.execute(alarms.delete().where(outdated))
            for alarm in found:
                connection.execute(
                    self._database.insert(alarms).on_conflict_do_nothing(), vars(alarm)
                )

    def alarms(self, task: str | None = None) -> list[Alarm]:
        query = sa.select(alarms).order_by(alarms.c.detected, alarms.c.task, alarms.c.metric)
        if task is not None:
            query = query.where(alarms.c.task == task)
        with self._database.reading() as connection:
            return [Alarm(**row) for row in connection.execute(query).mappings()]

    def runs(self, pipeline: str, last: int) -> list[Run]:
        """The pipeline's latest runs, oldest first."""
        query = sa.select(runs).where(runs.c.pipeline == pipeline)
        query = query.order_by(runs.c.ended.desc()).limit(last)
        with self._database.reading() as connection:
            return [Run(**row) for row in connection.execute(query).mappings()][::-1]

    def _read(self, query: sa.Select[Any]) -> Iterator[Attempt]:
        with self._database.reading() as connection:
            for row in connection.execute(query).mappings():
                fields: dict[str, Any] = {**row, "status": Status(row["status"])}
                yield Attempt(**fields)

    def _put_attempts(
        self, connection: sa.Connection, batch: list[Attempt]
    ) -> list[tuple[str, float | None]]:
        if not batch:
            return []
        insert = self._database.insert(attempts)
        statement = insert.on_conflict_do_update(
            index_elements=[attempts.c.id],
            set_={column.name: insert.excluded[column.name] for column in attempts.c},
            where=_NO_END_RECORD & (insert.excluded.status != "running"),
        ).returning(attempts.c.task, attempts.c.ended)
        rows = connection.execute(statement, [vars(attempt) for attempt in batch])
        return [(task, ended) for task, ended in rows]

    def _put_sources(self, connection: sa.Connection, batch: list[Source]) -> None:
        if rows := [vars(source) for source in sorted(batch, key=lambda s: s.fingerprint)]:
            connection.execute(self._database.insert(sources).on_conflict_do_nothing(), rows)

    def _put_heartbeat(self, connection: sa.Connection, beat: Heartbeat) -> None:
        last_seen = _larger(attempts.c.heartbeat, beat.at)
        values: dict[str, Any] = {"heartbeat": last_seen}
        for name in ("peak_memory_bytes", "peak_gpu_memory_bytes"):
            if getattr(beat, name):
                values[name] = _larger(attempts.c[name], getattr(beat, name))
        which = (attempts.c.id == beat.id) & _UNFINISHED
        if beat.status is None:
            # A later heartbeat shows that an attempt presumed lost is alive.
            which &= attempts.c.ended.is_(None) | (attempts.c.ended < beat.at)
            values |= {"status": "running", "ended": None, "runtime_s": None}
        else:
            runtime = last_seen - attempts.c.started
            values |= {"status": str(beat.status), "ended": last_seen, "runtime_s": runtime}
        connection.execute(attempts.update().where(which).values(values))

    def _mark_unchecked(
        self, connection: sa.Connection, ended: Sequence[tuple[str, float | None]]
    ) -> None:
        oldest: dict[str, float | None] = {}
        for task, end in ended:
            oldest[task] = min((t for t in (end, oldest.get(task)) if t is not None), default=None)
        for task, since in sorted(oldest.items()):
            insert = self._database.insert(tasks).values(
                task=task, unchecked_since=since, revision=0
            )
            changes: dict[str, Any] = {"revision": tasks.c.revision + 1}
            if since is not None:
                mark = tasks.c.unchecked_since
                changes["unchecked_since"] = sa.case((mark < since, mark), else_=since)
            connection.execute(insert.on_conflict_do_update(index_elements=["task"], set_=changes))


def _larger(column: sa.ColumnElement[Any], value: float) -> sa.ColumnElement[Any]:
    return sa.case((column > value, column), else_=sa.literal(value, column.type))
