"""A thorough look at a store, for `trident doctor`. It writes nothing that lasts."""

import math
import time
from typing import NamedTuple

import sqlalchemy as sa

from trident_flows.history import damage
from trident_flows.history.database import Database
from trident_flows.history.schema import metadata, tasks


class Health(NamedTuple):
    # Tables and columns that this version needs, and the store lacks.
    missing: list[str]
    # How far this machine's clock is ahead of the store's.
    skew_s: float


def examine(database: Database) -> Health:
    """Raises `StoreError` if it is damaged, or cannot be written."""
    missing = []
    with database.reading() as connection:
        if database.location.is_file:
            damage.check(connection, database.location, math.inf)
        skew_s, inspector = time.time() - database.now(connection), sa.inspect(connection)
        for name, table in metadata.tables.items():
            if inspector.has_table(name):
                present = {column["name"] for column in inspector.get_columns(name)}
                missing += [f"{name}.{c.name}" for c in table.columns if c.name not in present]
            else:
                missing.append(name)
    if not missing:
        with database.writing() as connection:
            connection.execute(tasks.insert().values(task="", revision=0))
            connection.rollback()
    return Health(missing, skew_s)
