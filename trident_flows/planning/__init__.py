"""Chooses replicas and pools with a MILP. Data in, data out."""
