"""From a size to a container's figures, and from a pod's status to a record."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GIB, MIB, attempt, history, run_script

from trident_flows.advisor.containers import Resources, fit
from trident_flows.advisor.handover import VARIABLE, Handover, decode
from trident_flows.advisor.pod_ending import end_record
from trident_flows.advisor.question import Answer
from trident_flows.model.errors import InfeasiblePlanError, SettingError
from trident_flows.model.records import Declaration, Recommendation, Status
from trident_flows.planning.places import parse_places, suitable
from trident_flows.planning.problem import Option

STARTED = attempt(None, Status.RUNNING, granted_memory_bytes=GIB, memory_limit_bytes=2 * GIB)
sizes = st.integers(32, 8192).map(lambda mib: mib * MIB)


def sized(written, size, most=0, match=False, ceiling=None, basis="task", cpus=None):
    advice = Recommendation("task", size, cpus or 1, basis, 9, False, ())
    answer = Answer(advice, None, basis == "task", cpus is not None, most)
    return fit(written, written.declare(Declaration("task")), answer, match, ceiling)


@given(st.none() | sizes, st.none() | sizes, sizes, sizes, st.booleans())
def test_a_container_stays_valid_and_its_limit_moves_only_for_cause(
    request, limit, size, most, match
):
    written = Resources(min(request, limit or request) if request else None, limit)
    new, _ = sized(written, size, most, match, ceiling=8 * GIB)
    assert new.memory <= (new.memory_limit or new.memory) <= 8 * GIB
    if limit and most < 0.9 * limit:
        assert new.memory_limit <= limit
    if not match:
        assert (new.memory_limit is None) == (limit is None)
        assert (new.memory_limit or 0) >= (limit or 0)
    if size <= (limit or size) or most >= limit:
        assert new.memory == size


def test_nothing_known_changes_nothing_and_guaranteed_pods_are_minded():
    assert sized(Resources(), 512 * MIB, basis="default") == (Resources(), [])
    guaranteed = Resources(None, 2 * GIB, None, 2.0)
    kept, [note] = sized(guaranteed, GIB, cpus=0.1)
    assert kept == Resources(GIB, 2 * GIB, 0.25, 2.0)
    assert "Guaranteed" in note
    matched, notes = sized(guaranteed, GIB, match=True, cpus=0.1)
    assert (matched.memory_limit, matched.is_guaranteed, notes) == (GIB, True, [])


def ended(terminated=None, **status):
    states = [{"name": "base", "state": {"terminated": terminated}}] if terminated else None
    return end_record(STARTED, {"status": {"containerStatuses": states, **status}}, "base", 2e9)


LOW = "The node was low on resource: memory. "


@pytest.mark.parametrize(
    ("message", "status", "peak"),
    [
        (LOW + "Container base was using 1500Mi, request is 1Gi, has larger", "oom", 1500 * MIB),
        (LOW + "Container base was using 1536000Ki, which exceeds its request", "oom", 1500 * MIB),
        (LOW, "oom", None),
        (LOW + "Container proxy was using 9Gi, request is 0", "killed", None),
        (
            "The node was low on resource: ephemeral-storage. Container base was using 9Gi",
            "killed",
            None,
        ),
    ],
)
def test_only_an_eviction_for_our_memory_is_an_oom(message, status, peak):
    record = ended(reason="Evicted", message=message)
    assert (record.status, record.peak_memory_bytes, record.error) == (status, peak, "Evicted")


def test_endings():
    assert ended(phase="Pending") is None
    assert ended({"exitCode": 137, "reason": "OOMKilled"}).peak_memory_bytes == 2 * GIB
    assert ended({"exitCode": 137, "reason": "Error"}).status == "killed"
    near_limit = json.dumps({"trident": {"peak_memory_bytes": 2 * GIB - MIB}})
    assert ended({"exitCode": 137, "message": near_limit}).status == "oom"


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["trident", "peak_memory_bytes", "error", "task"]), inner)
    ),
    max_leaves=5,
)


@given(st.text() | anything.map(lambda value: json.dumps({"trident": value})))
def test_a_pod_can_write_anything_in_its_message(message):
    record = ended({"exitCode": 0, "message": message})
    assert (record.task, record.status, record.error) == ("task", "succeeded", None)
    assert record.peak_memory_bytes is None or 0 <= record.peak_memory_bytes <= 2**62


def test_a_handover_survives_kubernetes_and_a_newer_launcher():
    handed = Handover(replace(STARTED, run_id="$(HOME)"), "/dev/termination-log")
    assert "$" not in handed.encode()
    assert decode(handed.encode().replace('[{"', '[{"new_field": 1, "')) == handed
    assert decode("{broken") is None


def test_a_pod_reports_its_whole_process_and_leaves_the_users_message_alone(tmp_path):
    message = tmp_path / "termination"
    variables = os.environ | {VARIABLE: Handover(STARTED, str(message)).encode()}
    source = """
        @trident_task
        def step(mib):
            return len(b"x" * mib * MIB) and current_grant().memory_bytes

        assert step(150) == step(1) == 2**30
    """
    run_script(tmp_path, source, env=variables)
    assert (
        150 * MIB
        < ended({"exitCode": 0, "message": message.read_text()}).peak_memory_bytes
        < 200 * MIB
    )
    assert [a.task for a in history()] == ["step", "step"]
    message.write_text("mine")
    subprocess.run(
        [sys.executable, "-m", "trident_flows", "run", "true"], env=variables, check=True
    )
    assert (message.read_text(), len(history())) == ("mine", 2)


POOLS = [
    {"name": "gpu", "cpus": 8, "memory": "16Gi", "gpus": 1, "price": 0.1},
    {"name": "large", "cpus": 8, "memory": "64Gi", "price": 2},
    {"name": "small", "cpus": 2, "memory": "4Gi", "price": 1},
]


def test_the_cheapest_share_of_a_node_wins_and_else_the_smallest_node():
    def best(pools, **need):
        option = Option(**{"seconds_per_item": 1, "cpus": 1, "memory_bytes": GIB} | need)
        return suitable("task", option, parse_places(pools, {}, "pools"))[0].pool.name

    assert (best(POOLS), best(POOLS, gpus=1)) == ("large", "gpu")
    assert best([pool | {"price": None} for pool in POOLS]) == "small"
    with pytest.raises(InfeasiblePlanError, match="it needs 100Gi of memory"):
        best(POOLS, memory_bytes=100 * GIB)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"memroy": "1Gi"}, "pool 'small': unknown key 'memroy'; did you mean 'memory'"),
        ({"memory": 4}, "did you mean '4Mi'"),
        ({"cpus": None}, "cpus is missing"),
        ({"nodes": True}, "a whole number"),
        ({"queue": 3}, "must be a str"),
        ({"name": "large"}, "two pools named"),
    ],
)
def test_a_wrong_pool_is_named(change, error):
    with pytest.raises(SettingError, match=error):
        parse_places([POOLS[1], POOLS[2] | change], {"queue": str}, "pools")
