"""Alembic migrations. They run by themselves when a store is opened."""
