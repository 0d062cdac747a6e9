"""Decides what a running pipeline should do. Views of it come in, and orders go out."""
