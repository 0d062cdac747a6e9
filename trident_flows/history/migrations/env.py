"""Alembic's entry point. The caller supplies the connection and owns the transaction."""

from alembic import context

from trident_flows.history.schema import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
