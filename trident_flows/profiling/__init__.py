"""Measures a process tree, a cgroup, a GPU, an input and a function's code."""
