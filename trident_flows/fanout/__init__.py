"""Runs a function over many items, in chunks that `balancing` chooses. Knows no orchestrator."""
