"""What the provider adds to parsing a DAG file of 20 tasks. Run it where Airflow is installed.

Each parse is a new process that has imported Airflow already, as the DAG processor's are.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

REPEATS = 15
DAG = """
from airflow.providers.standard.operators.python import BranchPythonOperator
from airflow.sdk import DAG, task
{imports}

with DAG("parsed"):
    for number in range(19):
        @task(task_id=f"task_{{number}}")
        {decorator}
        def work(): ...
        work()
    {last}
"""
PLAIN = DAG.format(
    imports="", decorator="", last="BranchPythonOperator(task_id='last', python_callable=print)"
)
OURS = DAG.format(
    imports="import airflow_provider.plugin\n"
    "from airflow_provider.operators import TridentDriftCheckOperator\n"
    "from trident_flows import trident_task",
    decorator="@trident_task(memory='1Gi')",
    last="TridentDriftCheckOperator(task_id='last')",
)
PARSE = """
import sys, time
import airflow.sdk
from airflow.dag_processing.dagbag import DagBag
started = time.perf_counter()
bag = DagBag(sys.argv[1])
assert len(bag.dags["parsed"].tasks) == 20, bag.import_errors
print(1000 * (time.perf_counter() - started))
"""


def main():
    with tempfile.TemporaryDirectory() as home:
        settings = {"CORE__LOAD_EXAMPLES": "false", "TRIDENT__PROFILE": "true"}
        variables = os.environ | {f"AIRFLOW__{key}": value for key, value in settings.items()}
        variables |= {"AIRFLOW_HOME": home, "DO_NOT_TRACK": "1"}
        times = {"plain": [], "trident": []}
        for _ in range(REPEATS):
            for name, text in (("plain", PLAIN), ("trident", OURS)):
                (path := Path(home, f"{name}.py")).write_text(text)
                output = subprocess.check_output([sys.executable, "-c", PARSE, path], env=variables)
                times[name].append(float(output.split()[-1]))
    plain, ours = (statistics.median(each) for each in times.values())
    print(f"median ms: {plain:.0f} plain, {ours:.0f} ours; {ours - plain:.0f} more (target: 50)")


if __name__ == "__main__":
    main()
