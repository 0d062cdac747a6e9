import os
import subprocess
import sys

from support import history

DAG = """
from __future__ import annotations

from typing import Dict

from airflow.sdk import dag, task

from trident_flows import trident_task


@dag
def sized():
    @task
    @trident_task(memory="1Gi")
    def below() -> Dict[str, int]:
        return {"size": 3}

    @trident_task(input_size=lambda value: value)
    @task
    def above(value, factor, run_id=None):
        assert run_id
        return value * factor

    @task
    def check(values):
        assert list(values) == [3, 6]

    check(above.partial(factor=below()["size"]).expand(value=[1, 2]))


sized()
"""


def test_either_order_of_decorators_in_a_dag_run(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "sized.py").write_text(DAG)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "DO_NOT_TRACK": "1",
    }
    for arguments in (["db", "migrate"], ["dags", "reserialize"], ["dags", "test", "sized"]):
        command = [sys.executable, "-m", "airflow", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    records = history()
    assert sorted((a.task, a.input_bytes) for a in records) == [
        ("above", 1),
        ("above", 2),
        ("below", None),
    ]
    assert {(a.status, a.origin, a.pipeline) for a in records} == {
        ("succeeded", "airflow", "sized")
    }
    assert len({a.task_run_id for a in records}) == 3
