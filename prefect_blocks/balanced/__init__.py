"""`balanced_map`: a fan-out under any of Prefect's task runners."""
