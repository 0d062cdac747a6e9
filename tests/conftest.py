import os
import sys

import pytest
from hypothesis import settings

from trident_flows.advisor import observation, recorder
from trident_flows.model import errors

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def store_path(tmp_path, monkeypatch):
    """Each test has its own store and data folder, and starts with no warning used up."""
    path = tmp_path / "store" / "history.db"
    monkeypatch.setenv("TRIDENT_DB", str(path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    for name in (
        "TRIDENT_MODE",
        "TRIDENT_RISK",
        "TRIDENT_STORE_SOURCE",
        "KUBERNETES_SERVICE_HOST",
        "CUDA_VISIBLE_DEVICES",
    ):
        monkeypatch.delenv(name, raising=False)
    errors._warned.clear()
    yield path
    observation.close_idle_monitors()
    while recorder._recorders:
        recorder._recorders.popitem()[1].journal.close()


@pytest.fixture
def memory_cgroup():
    """Makes a real, nested memory cgroup, and gives a function that moves a child into it."""
    from trident_flows.profiling.cgroup import own_cgroup

    folders = own_cgroup().memory_folders if sys.platform == "linux" else ()
    if not folders or not os.path.exists(f"{folders[0]}/memory.limit_in_bytes"):
        pytest.skip("needs a cgroup v1 memory controller")
    outer = f"{folders[0]}/trident-test-{os.getpid()}"
    try:
        os.makedirs(f"{outer}/inner")
    except OSError:
        pytest.skip("may not create a cgroup")

    def limited_to(size):
        for name in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
            if os.path.exists(f"{outer}/{name}"):
                with open(f"{outer}/{name}", "w") as limit:
                    limit.write(str(size))

        def enter():
            with open(f"{outer}/inner/cgroup.procs", "w") as members:
                members.write("0")

        return enter

    yield limited_to
    from support import wait_until

    def is_empty():
        with open(f"{outer}/inner/cgroup.procs") as members:
            return not members.read()

    wait_until(is_empty)
    os.rmdir(f"{outer}/inner")
    os.rmdir(outer)
