"""A real scheduler, API server and DAG processor, on loopback."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import httpx
from support import free_port, wait_until

SERVICES = (["api-server"], ["dag-processor"], ["scheduler", "--skip-serve-logs"])


def environment(home, **settings):
    """Settings are `section__key=value`."""
    settings = {"core__load_examples": "false", **settings}
    ambient = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "TRIDENT"))}
    ambient |= {"AIRFLOW_HOME": str(home), "XDG_DATA_HOME": str(home), "DO_NOT_TRACK": "1"}
    ambient["PATH"] = os.path.dirname(sys.executable) + os.pathsep + ambient["PATH"]
    return ambient | {f"AIRFLOW__{key.upper()}": str(value) for key, value in settings.items()}


class Cluster:
    def __init__(self, home, variables, **settings):
        self.home, self._processes, port = home, [], free_port()
        url = f"http://127.0.0.1:{port}"
        self._environment = variables | environment(
            home,
            api__host="127.0.0.1",
            api__port=port,
            api__base_url=url,
            api_auth__jwt_secret=uuid.uuid4().hex * 2,
            core__execution_api_server_url=f"{url}/execution/",
            core__simple_auth_manager_all_admins="true",
            core__parallelism=3,
            scheduler__use_job_schedule="false",
            dag_processor__parsing_processes=1,
            dag_processor__min_file_process_interval=3600,
            **settings,
        )
        self.api = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def start(self, before_scheduler=None):
        migrate = [sys.executable, "-m", "airflow", "db", "migrate"]
        subprocess.run(migrate, env=self._environment, check=True, stdout=subprocess.DEVNULL)
        for service in SERVICES:
            with open(self.home / f"{service[0]}.log", "w") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", "airflow", *service],
                    env=self._environment,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=before_scheduler if service[0] == "scheduler" else None,
                )
            self._processes.append(process)
        token = wait_until(self._token, 120)
        self.api.headers["Authorization"] = f"Bearer {token}"

    def stop(self):
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in self._processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
        self.api.close()

    def get(self, path):
        return self.api.get(f"/api/v2/{path}").raise_for_status().json()

    def run(self, dag_id):
        """Trigger a run and wait for its end. Returns its id, and each task's state."""
        dag = f"/api/v2/dags/{dag_id}"
        wait_until(lambda: self.api.patch(dag, json={"is_paused": False}).is_success, 90)
        created = self.api.post(f"{dag}/dagRuns", json={"logical_date": None})
        run_id = created.raise_for_status().json()["dag_run_id"]
        run = f"dags/{dag_id}/dagRuns/{run_id}"
        wait_until(lambda: self.get(run)["state"] in ("success", "failed"), 150, every=0.5)
        instances = self.get(f"{run}/taskInstances")["task_instances"]
        return run_id, {instance["task_id"]: instance["state"] for instance in instances}

    def xcom(self, dag_id, run_id, task_id, key="return_value"):
        path = f"dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}/xcomEntries/{key}"
        return self.get(path)["value"]

    def log(self, dag_id, run_id, task_id):
        folder = self.home / "logs" / f"dag_id={dag_id}" / f"run_id={run_id}" / f"task_id={task_id}"
        return "".join(path.read_text() for path in folder.rglob("*.log"))

    def _token(self):
        assert all(process.poll() is None for process in self._processes), f"see {self.home}"
        with suppress(httpx.HTTPError):
            return self.api.get("/auth/token").raise_for_status().json()["access_token"]
