"""Runs attempts on a Ray cluster. Ray places them; a worker of ours measures and bounds each."""
