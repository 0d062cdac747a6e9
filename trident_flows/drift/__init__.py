"""Notices lasting changes in a task's memory or run time. Data in, data out."""
