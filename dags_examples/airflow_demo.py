"""Runs airflow/planned.py twice on a real scheduler: on its author's guess, then on history."""

import shutil
import tempfile
from pathlib import Path

from local_airflow import LocalAirflow, most_at_once

from trident_flows.model.units import format_memory


def run(airflow, title):
    print(f"\n{title}")
    run_id = airflow.trigger("planned")
    instances = airflow.finish("planned", run_id)
    if failed := [each["task_id"] for each in instances if each["state"] != "success"]:
        raise SystemExit(f"{', '.join(failed)} did not succeed")
    shards = [each for each in instances if each["task_id"] == "index"]
    for shard in shards:
        entry = airflow.xcom("planned", run_id, "index", "trident", shard["map_index"])
        sizes = (
            entry["input_bytes"],
            entry["memory_bytes"],
            entry["attempts"][-1]["peak_memory_bytes"],
        )
        print("  input {:>6}   granted {:>6}   peak {:>6}".format(*map(format_memory, sizes)))
    replicas = airflow.xcom("planned", run_id, "plan")["stages"]["index"]["replicas"]
    print(f"  planned {replicas} at once, and {most_at_once(shards)} ran at once")


def main():
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "dags").mkdir()
        shutil.copy(Path(__file__).parent / "airflow" / "planned.py", home / "dags")
        airflow = LocalAirflow(home, {"TRIDENT_DB": str(home / "history.db")})
        print("Starting Airflow on loopback...")
        try:
            airflow.start()
            run(airflow, "Run 1: each shard is declared at 2Gi, and the run may use 2Gi")
            run(airflow, "Run 2: sized from history")
        finally:
            airflow.stop()


if __name__ == "__main__":
    main()
