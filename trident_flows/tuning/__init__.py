"""Finds the fastest settings that fit in memory."""
