"""Trident for Airflow 3. Airflow imports this while it starts, so it imports nothing itself."""
