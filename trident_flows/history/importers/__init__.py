"""Reads other people's files into attempts."""
