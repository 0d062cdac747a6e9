"""Spreads a fan-out's items over workers by resource vector, in chunks of the right size."""
