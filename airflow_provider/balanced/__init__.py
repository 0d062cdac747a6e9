"""The tasks of a `TridentBalancedGroup`. DAGs import `operators`; the rest loads when they run."""
