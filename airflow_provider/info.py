"""What Airflow is told of the provider."""

from typing import Any


def _option(description: str, default: str = "", kind: str = "string") -> dict[str, Any]:
    return {
        "description": description,
        "version_added": None,
        "type": kind,
        "example": None,
        "default": default,
    }


def get_provider_info() -> dict[str, Any]:
    options = {
        "profile": _option("Measure every task, with no change to any DAG.", "False", "boolean"),
        "include": _option("Profile only these: patterns over dag_id.task_id, with commas.", "*"),
        "exclude": _option("Never profile these. It outranks include."),
        "conn_id": _option("The connection, of type trident, that names the history store."),
    }
    return {
        # Airflow insists on the distribution's name.
        "package-name": "trident-flows",
        "name": "Trident Flows",
        "description": "Measures what tasks really use, and notices when that drifts.",
        "connection-types": [
            {
                "connection-type": "trident",
                "hook-class-name": "airflow_provider.hooks.TridentHook",
                "hook-name": "Trident history",
                "ui-field-behaviour": {
                    "hidden-fields": [],
                    "relabeling": {"schema": "Database, or a SQLite file's path"},
                    "placeholders": {"host": "Leave empty for SQLite"},
                },
            }
        ],
        "config": {"trident": {"description": "Trident Flows", "options": options}},
    }
