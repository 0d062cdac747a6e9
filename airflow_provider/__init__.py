"""The home of everything that imports Airflow. `@trident_task` needs nothing from here."""
