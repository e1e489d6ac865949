"""Kept memory, free space and the rest, over made-up readings of an agent."""

import numpy as np
import pytest

from safeclient.probe._recording import COLUMNS
from safeclient.probe._results import make_report
from tests.probe.synthetic import MIB, process, recording, times, with_agent

T = times(np.random.default_rng(0), 90)
BATCHES = np.random.default_rng(0).uniform(-30, 60, len(T)).clip(0)  # MiB; often none is held
BY_FITS = np.interp(T, (0, 20, 27, 50, 56, 70, 77, 90), (0, 2, 6, 9, 26, 27, 31, 36))


def report(*others, t=T, **bands):
    return make_report(recording(t, with_agent(**bands), *others, agent="on"))


def found(result):
    return [(finding.cause, pytest.approx(finding.rate, rel=0.15)) for finding in result.findings]


@pytest.mark.parametrize(
    ("bands", "findings", "advice"),
    [
        ({"in_use": 0.1 * T + BATCHES, "free": 90 - BATCHES}, [("heap", 0.1)], "bytes in use"),
        ({"in_use": T, "free": 90 - T}, [("heap", 1)], "bytes in use"),
        ({"in_use": 2 * T, "free": T}, [("heap", 2)], "--explain"),
        ({"other": 2 * T}, [("heap", 2)], "--native"),
        ({"other": 2 * T}, [("heap", 2)], "ARROW_DEFAULT_MEMORY_POOL=system"),
        ({"in_use": T, "other": 2 * T}, [("heap", 3)], "bytes in use"),
        ({"free": 2 * T}, [("fragmentation", 2)], "MALLOC_MMAP_THRESHOLD_=65536"),
        ({"free": 2 * T, "allocator": "jemalloc"}, [("fragmentation", 2)], "MALLOC_CONF"),
        ({"in_use": 0.1 * T, "free": 3 * T}, [("fragmentation", 3), ("heap", 0.1)], "`heap`"),
    ],
)
def test_growth_is_put_down_to_its_band(bands, findings, advice):
    result = report(**bands)
    assert (result.verdict, found(result)) == ("leak", findings)
    assert advice in result.findings[0].advice
    assert result.findings[0].seconds_left


@pytest.mark.parametrize(
    "bands",
    [
        pytest.param({"in_use": BATCHES, "free": 90 - BATCHES + BY_FITS}, id="varied batches"),
        pytest.param({"free": 0.3 * T}, id="free space that grows steadily, but by little"),
        pytest.param({"free": 4 * np.minimum(T, 50)}, id="free space that has levelled off"),
        pytest.param({"in_use": 200 - 2 * T, "free": 2 * T}, id="memory that is being freed"),
        pytest.param({"free": 3 * T, "other": -3 * T}, id="free space that is not resident"),
    ],
)
def test_free_space_is_no_leak(bands):
    assert report(**bands).verdict == "stable"


@pytest.mark.parametrize(
    ("bands", "finding"),
    [({"other": 2 * T}, ("heap", 2)), ({"free": 12 * T}, ("fragmentation", 12))],
)
def test_a_large_heap_does_not_hide_fast_growth(bands, finding):
    assert found(report(in_use=8000, **bands)) == [finding]


@pytest.mark.parametrize("is_heard", [T < 64, (T < 7) | (T > 85)])
def test_rss_is_judged_where_the_agent_fell_silent(is_heard):
    facts, alive, columns = with_agent(in_use=20 * np.maximum(T - 64, 0))
    for name in columns.keys() & COLUMNS[COLUMNS.index("malloc_used") :]:
        columns[name] = np.where(is_heard, columns[name], np.nan)
    result = make_report(recording(T, (facts, alive, columns), agent="on"))
    assert found(result) == [("heap", 20)]
    assert "reported too seldom" in " ".join(result.notes)


def test_what_is_kept_but_never_written_to_meets_no_limit():
    (finding,) = report(in_use=100 * T, other=-100 * T).findings
    assert (finding.cause, finding.seconds_left) == ("heap", None)


@pytest.mark.parametrize("full_at", [60, 66])
def test_floors_that_have_levelled_off_are_no_leak(full_at):
    assert (
        report(in_use=3 * np.minimum(T, full_at) + (T % 15 > 1) * (T % 15) * 10).verdict == "stable"
    )


@pytest.mark.parametrize(("training", "verdict"), [(0, "stable"), (T < 42, "leak")])
def test_a_first_loop_that_is_the_shorter_one_is_loading_unless_it_trains(training, verdict):
    assert report(in_use=20 * np.minimum(T, 42), place=T > 42, training=training).verdict == verdict


def test_a_small_uneven_rise_is_judged_where_rss_alone_could_not():
    t = T * 40 / 90
    assert [cause for cause, _ in found(report(t=t, in_use=BY_FITS))] == ["heap"]
    blind = make_report(recording(t, process(anon=(300 + BY_FITS) * MIB)))
    assert blind.verdict == "stable"
    assert "too little to judge by RSS alone" in " ".join(blind.notes)


def test_filling_an_array_that_was_allocated_at_the_start_is_no_finding():
    filling = report(in_use=1000, other=3 * T - 1000, other_mapped=0)
    assert (filling.verdict, "first writes" in filling.reason) == ("inconclusive", True)
    assert found(report(in_use=1000, other=3 * T - 1000, other_mapped=3 * T * MIB)) == [("heap", 3)]


def test_cuda_memory_that_is_reserved_but_unused_is_fragmentation():
    result = report(cuda=2000 * MIB, cuda_reserved=(2500 + 30 * T) * MIB)
    assert found(result) == [("fragmentation", 30)]
    assert "expandable_segments" in result.findings[0].advice


def test_objects_that_no_full_collection_has_seen_may_be_garbage():
    def notes(collections):
        return " ".join(report(python_used=T * MIB, full_collections=collections).notes)

    assert "gc.collect()" in notes(3)
    assert "gc.collect()" not in notes(T // 20)


def test_a_rise_like_the_one_that_the_last_collection_freed_is_no_finding():
    objects = np.where(T < 12, 3 * T, T - 12) * MIB
    assert report(python_used=objects, full_collections=T >= 12).verdict == "inconclusive"
    assert report(python_used=T * MIB, full_collections=T >= 12).verdict == "leak"


def test_fragmentation_that_comes_in_bursts_is_found():
    bursts = np.interp(
        T, (0, 20, 25, 40, 45, 68, 74, 80, 90), (0, 5, 90, 95, 160, 162, 200, 225, 225)
    )
    assert [finding.cause for finding in report(free=bursts).findings] == ["fragmentation"]


def test_a_job_that_is_still_importing_has_no_verdict():
    importing = {"in_use": 4 * T, "modules": 30 * T}
    assert report(**importing).verdict == "inconclusive"
    assert found(report(**importing | {"modules": 30 * np.minimum(T, 60)})) == [("heap", 4)]


@pytest.mark.parametrize("marked_by_workers", [False, True])
def test_floors_are_compared_from_epoch_to_epoch(marked_by_workers):
    epoch, phase = np.divmod(T, 15)
    teeth = np.random.default_rng(0).uniform(20, 60, 6)[epoch.astype(int)]
    # Without workers, only the teeth mark the epochs.
    held = (phase > 1) * (teeth * phase if marked_by_workers else 40 * phase)
    workers = [process(1 + n, "worker", parent=0, alive=epoch == n) for n in range(6)]
    workers *= marked_by_workers
    assert found(report(*workers, in_use=held + 3 * epoch)) == [("heap", 0.2)]
    assert report(*workers, in_use=held).verdict == "stable"


@pytest.mark.parametrize(
    ("levels", "verdict"), [((0, 4, 8), "inconclusive"), ((0, 8, 8), "stable")]
)
def test_a_rise_in_each_of_a_few_epochs_is_not_stable(levels, verdict):
    epoch = (T // 31).astype(int)
    workers = [process(1 + n, "worker", parent=0, alive=epoch == n) for n in range(3)]
    assert report(*workers, in_use=np.array(levels)[epoch]).verdict == verdict


def test_workers_that_grow_through_each_epoch_get_a_rate_and_the_longest_epoch():
    def notes(gained):
        columns = {"parent": 0, "anon": (200 + gained) * MIB}
        workers = [process(1 + n, "worker", alive=n // 2 == T // 20, **columns) for n in range(10)]
        job = recording(T, process(), *workers, memory_left=(6000 - 2 * gained) * MIB)
        result = make_report(job)
        assert result.verdict == "stable"
        return " ".join(result.notes)

    assert "by 5.0 MiB/s each, 2 at a time" in notes(T % 20 * 5)
    assert "fits in memory is about 10 minutes" in notes(T % 20 * 5)
    assert "give it back" in notes(np.minimum(T % 20, 5) * 20)
    assert "fits in memory" not in notes(np.minimum(T % 20, 5) * 20)


@pytest.mark.parametrize(
    ("ending", "status", "verdict"),
    [
        pytest.param({"place": T // 0.7 % 3 + 9 * (T > 55)}, 0, "leak", id="an evaluation"),
        pytest.param({"place": T // 0.7 % 3}, 0, "stable", id="the same loop, with a full buffer"),
        pytest.param({"place": T > 55, "training": T > 60}, 0, "stable", id="loading, training"),
        pytest.param({"place": T > 55}, 124, "stable", id="a job that was cut short"),
    ],
)
def test_growth_that_ends_with_the_main_loop_is_a_leak(ending, status, verdict):
    job = recording(T, with_agent(in_use=3 * np.minimum(T, 55), **ending), agent="on")
    job.ending["status"] = status
    assert make_report(job).verdict == verdict
