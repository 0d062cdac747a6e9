"""How fast work can go, as a function of its input, settings and parallelism."""
