"""Replays history against our policy and its peers. Data in, data out."""
