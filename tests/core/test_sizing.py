import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GIB, MIB, attempt

from trident_flows.model.records import Bounds, Declaration, Status
from trident_flows.sizing.duration import Timer
from trident_flows.sizing.policy import Sizer, retry_size


def advise(history, input_mib=None, code="v1", stale_before=None, **declared):
    declaration = Declaration("task", **{"memory_bytes": 4 * GIB} | declared)
    input_bytes = None if input_mib is None else int(input_mib * MIB)
    return Sizer(history, code, stale_before).recommend(declaration, input_bytes, Bounds())


def mib(*arguments, **options):
    return advise(*arguments, **options).memory_bytes / MIB


def steady(peak=100, count=20, **fields):
    return [attempt(peak, **fields) for _ in range(count)]


def following(law, sizes=(10, 20, 50, 100, 200, 400)):
    return [attempt(law(size), input_bytes=size * MIB) for size in sizes]


def test_the_declaration_stands_while_evidence_is_thin():
    advice = advise(steady(count=2))
    assert (advice.memory_bytes, advice.basis) == (4 * GIB, "declared")
    assert "not enough data" in advice.reasons[0]
    assert mib(steady(500, count=1), memory_bytes=200 * MIB) > 500


def test_the_margin_is_one_sided_and_shrinks_with_evidence():
    assert 1100 < mib(steady(1000, 100)) < mib(steady(1000, 3)) < 1250


def test_a_rare_peak_is_never_an_outlier():
    assert mib([attempt(900), *steady(count=200)]) > 900


@pytest.mark.parametrize(
    "law", [lambda x: 50 + 3 * x, lambda x: 80 + x * x / 100, lambda x: 60 + 40 * x**0.5]
)
def test_sizes_follow_the_input(law):
    for size in (15, 150, 400):
        assert law(size) < mib(following(law), size) < 1.3 * law(size)
        assert not advise(following(law), size).extrapolated
    advice = advise(following(law), 1600)
    assert advice.extrapolated
    assert advice.memory_bytes > law(1600) * MIB
    assert any("larger than any seen" in reason for reason in advice.reasons)


def test_a_larger_input_when_the_slope_is_flat_or_unknown():
    assert mib(following(lambda x: 100), 4000) < 200
    assert mib(steady(input_bytes=10 * MIB), 100) > 1000


def test_the_same_code_outranks_the_task():
    before = steady(800)
    edited = advise([*before, *steady(100, 2, fingerprint="v2")], code="v2")
    assert edited.basis == "task"
    assert edited.memory_bytes > advise(before).memory_bytes
    known = advise([*before, *steady(100, 3, fingerprint="v2")], code="v2")
    assert known.basis == "fingerprint"
    assert known.memory_bytes < 130 * MIB


@pytest.mark.parametrize("status", [Status.FAILED, Status.KILLED, Status.LOST])
def test_only_an_oom_raises_sizes(status):
    history = steady()
    assert mib([*history, attempt(900, status, granted_memory_bytes=GIB)]) == mib(history)


def test_shared_peaks_are_not_learnt():
    history = steady()
    assert mib([*history, attempt(900, shared_process=True)]) == mib(history)
    assert advise(steady(shared_process=True)).basis == "declared"


def test_an_oom_is_remembered_until_it_is_outlived():
    history = [*steady(), attempt(150, Status.OOM, granted_memory_bytes=300 * MIB)]
    assert mib(history) == 600
    assert mib(history + steady(count=10)) == 375
    assert 150 <= mib(history + steady(count=60)) < 300


def test_an_oom_on_a_large_input_spares_small_ones():
    oom = attempt(2000, Status.OOM, input_bytes=1000 * MIB)
    history = [*following(lambda x: 50 + 3 * x), oom]
    assert mib(history, 1000) >= 4000
    assert mib(history, 10) < 110


def test_stale_samples_stop_counting():
    old, new = steady(800), steady(100, 4)
    assert mib(old + new) > 800
    assert mib(old + new, stale_before=new[0].ended) < 130


def test_bounds_are_applied_and_named():
    clamped = advise(steady(1000), memory_bytes=None, max_memory_bytes=GIB)
    assert clamped.memory_bytes == GIB
    assert any("max_memory" in reason for reason in clamped.reasons)
    assert mib(steady(), oom_retries=0) == 4096


@pytest.mark.parametrize(
    ("used", "declared", "expected"),
    [
        ({"cpu_seconds": 0.3}, 1, 0.05),
        ({"cpu_seconds": 9.9}, 8, 1),
        ({"cpu_seconds": 3, "cpu_wait_seconds": 7}, 1, 1),
        ({"cpu_seconds": 25}, None, 2.75),
        ({"cpu_seconds": 30, "granted_cpus": 4}, 4, 4),
        ({"cpu_seconds": 60}, 2, 2),
        ({}, 3, 3),
    ],
)
def test_cpus(used, declared, expected):
    assert advise(steady(**used), cpus=declared).cpus == expected


def test_retries_grow_and_stay_within_bounds():
    declared = Declaration("task", GIB, max_memory_bytes=2 * GIB)
    budget = Bounds(8 * GIB)
    assert retry_size(declared, 100 * MIB, 150 * MIB, 1, budget) == 300 * MIB
    assert retry_size(declared, 300 * MIB, 0, 2, budget) == 2 * GIB
    assert retry_size(declared, 300 * MIB, 0, 3, budget) is None
    assert retry_size(declared, 2 * GIB, 0, 1, budget) is None
    assert retry_size(Declaration("task", GIB), 100 * MIB, 0, 2, Bounds()) == GIB


def test_durations_follow_the_input():
    timer = Timer([attempt(runtime_s=n / 10, input_bytes=n) for n in range(10, 200, 10)])
    assert timer.expect(100).typical_s == pytest.approx(10, rel=0.05)
    assert Timer([]).expect(100) is None


@given(st.lists(st.tuples(st.integers(1, 10**5), st.none() | st.integers(0, 2**40)), min_size=1))
def test_no_attempt_in_the_history_would_have_been_undersized(samples):
    history = [attempt(peak, input_bytes=size) for peak, size in samples]
    sizer = Sizer(history, "v1")
    for past in history:
        size = sizer.recommend(Declaration("task"), past.input_bytes, Bounds()).memory_bytes
        assert size % MIB == 0
        assert size >= past.peak_memory_bytes
