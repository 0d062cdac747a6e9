"""A private Prefect server on loopback with no telemetry, and a fresh Trident store."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress


@contextmanager
def local_prefect():
    """Enter it before importing Prefect, which is when Prefect reads its settings."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "TRIDENT_"))]:
            del os.environ[name]
        os.environ.update(
            TRIDENT_DB=f"{home}/history.db",
            PREFECT_HOME=home,
            PREFECT_API_URL=f"http://127.0.0.1:{port}/api",
            PREFECT_LOGGING_LEVEL="WARNING",
            PREFECT_SERVER_ANALYTICS_ENABLED="false",
            DO_NOT_TRACK="1",
        )
        command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command + address, start_new_session=True, **quiet)
        try:
            _wait_for(f"http://127.0.0.1:{port}/api/health")
            yield server
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            APILogWorker.drain_all(timeout=30)
            EventsWorker.drain_all(timeout=30)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def wait_until_idle(server):
    """The server digests task events long after they are sent, on the same cores."""
    import psutil

    process = psutil.Process(server.pid)
    for _ in range(120):
        if process.cpu_percent(1.0) < 15:
            return


def _wait_for(url):
    for _ in range(600):
        with suppress(OSError), urllib.request.urlopen(url, timeout=1):
            return
        time.sleep(0.2)
    raise SystemExit("the Prefect server did not start")
