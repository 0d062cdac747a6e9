"""Frozen records, units and errors. Standard library only."""
