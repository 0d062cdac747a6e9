"""The store of attempts, its migrations, the spool in front of it, and importers."""
