"""Causes, places and limits, over made-up recordings of whole jobs."""

import dataclasses

import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe.synthetic import MIB, process, recording, times, with_agent

T = times(np.random.default_rng(0))
LEAKING = (200 + 5 * T) * MIB


def found(report):
    return [(f.cause, f.role, f.rank, round(f.rate, 1), f.unit) for f in report.findings]


def workers(count=2, parent=0, rank=None, first=1, **columns):
    return [process(first + n, "worker", rank, parent, **columns) for n in range(count)]


@pytest.mark.parametrize(
    ("columns", "cause", "rate", "unit"),
    [
        ({"anon": LEAKING}, "heap", 5, "MiB/s"),
        ({"swap": 5 * T * MIB}, "heap", 5, "MiB/s"),
        ({"cuda": LEAKING}, "heap", 5, "MiB/s"),
        ({"descriptors": 9 * T, "anon": (99 + T) * MIB}, "file-descriptors", 9, "descriptors/s"),
        ({"threads": 5 * T, "anon": LEAKING, "descriptors": 5 * T}, "threads", 5, "threads/s"),
        ({"children": T, "descriptors": 4 * T, "threads": T}, "processes", 1, "processes/s"),
        (
            {"shared": LEAKING, "shared_mapped": LEAKING, "descriptors": 10 * T},
            "shared-memory",
            5,
            "MiB/s",
        ),
        ({"descriptors": 10 * T, "shared_mapped": LEAKING}, "shared-memory", 5, "MiB/s"),
    ],
)
def test_each_cause_is_reported_without_its_symptoms(columns, cause, rate, unit):
    report = make_report(recording(T, process(**columns)))
    assert (report.verdict, found(report)) == ("leak", [(cause, "main", None, rate, unit)])


def test_the_descriptors_of_kept_labels_do_not_hide_a_leaking_heap():
    pages = 200 * T * 4090
    columns = {"descriptors": 200 * T, "shared": pages, "shared_mapped": pages, "anon": LEAKING}
    job = recording(T, process(**columns))
    job.processes[0] = dataclasses.replace(job.processes[0], newest_descriptors="files in /dev/shm")
    assert {each.cause for each in make_report(job).findings} == {"heap", "shared-memory"}


@pytest.mark.parametrize(
    ("columns", "note"),
    [
        ({"file": LEAKING}, "page cache"),
        ({"shared": LEAKING, "shared_mapped": 500 * MIB}, "blocks whose size is fixed"),
        ({"anon": np.minimum(T, 10) * 30 * MIB}, "then held its level"),
    ],
)
def test_harmless_growth_of_rss_is_explained(columns, note):
    report = make_report(recording(T, process(**columns)))
    assert report.verdict == "stable"
    assert note in " ".join(report.notes)


def test_the_note_on_a_full_buffer_says_when_it_filled():
    report = make_report(recording(T, process(anon=np.minimum(T, 30) * 30 * MIB)))
    assert "rose until 29 s and then held its level" in " ".join(report.notes)


@pytest.mark.parametrize("role", ["main", "rank"])
@pytest.mark.parametrize("work", [24, 30, 34])
def test_pythons_slow_exit_does_not_hide_a_leak(role, work):
    anon = (200 + 5 * np.minimum(T, work)) * MIB
    report = make_report(recording(T, process(role=role, anon=anon, catches_sigint=work > T)))
    assert found(report) == [("heap", role, None, 5, "MiB/s")]


@pytest.mark.parametrize(
    ("dropped", "columns", "verdict"),
    [
        (15, {"anon": (200 + 5 * np.minimum(T, 15)) * MIB}, "stable"),
        (22, {"anon": (200 + 5 * np.maximum(T - 22, 0)) * MIB}, "leak"),
        (22, {"descriptors": 10 + 5 * np.maximum(T - 22, 0)}, "leak"),
    ],
)
def test_a_job_that_drops_its_sigint_handler_is_judged_to_its_end(dropped, columns, verdict):
    assert (
        make_report(recording(T, process(catches_sigint=dropped > T, **columns))).verdict == verdict
    )


def restarted(period, anon):
    return [
        process(1 + n, "worker", parent=0, alive=T // period == n, anon=anon)
        for n in range(int(T[-1] // period) + 1)
    ]


@pytest.mark.parametrize("period", [3, 14, 25])
def test_workers_that_grow_until_they_are_restarted_are_stable(period):
    report = make_report(recording(T, process(), *restarted(period, (200 + T % period * 9) * MIB)))
    assert report.verdict == "stable"
    assert "give it back when they are restarted" in " ".join(report.notes)


def test_restarted_workers_are_not_blamed_for_what_they_inherit():
    report = make_report(recording(T, process(anon=LEAKING), *restarted(4, LEAKING)))
    assert found(report) == [("heap", "main", None, 5, "MiB/s")]


def test_a_lasting_worker_is_judged_beside_short_lived_ones():
    leaking = process(99, "worker", parent=0, anon=LEAKING)
    report = make_report(recording(T, process(), leaking, *restarted(4, 200 * MIB)))
    assert [finding.pids for finding in report.findings] == [(199,)]


def test_workers_of_a_rank_are_one_finding_and_the_worst_comes_first():
    ranks = process(0, "rank", 0, anon=(200 + T) * MIB), process(1, "rank", 1)
    report = make_report(recording(T, *ranks, *workers(3, 1, 1, first=2, anon=LEAKING)))
    assert found(report) == [("heap", "worker", 1, 15, "MiB/s"), ("heap", "rank", 0, 1, "MiB/s")]
    times_left = [each.seconds_left for each in (*report.findings, report)]
    assert times_left == pytest.approx([10_000 / 15, 10_000, 10_000 / 16], rel=0.01)


def test_findings_are_ranked_by_their_own_times_whatever_their_cause():
    with_files = with_agent(in_use=2 * T, descriptors=10 + 5 * T)
    report = make_report(recording(T, with_files, agent="on"))
    assert [(f.cause, f.seconds_left) for f in report.findings] == [
        ("file-descriptors", pytest.approx(165, rel=0.05)),
        ("heap", pytest.approx(5000, rel=0.01)),
    ]
    slow_heap = with_agent(in_use=0.6 * T, free=7 * T)
    report = make_report(recording(T, slow_heap, agent="on", memory_left=700 * MIB))
    assert [(f.cause, round(f.seconds_left)) for f in report.findings] == [
        ("fragmentation", 100),
        ("heap", 1167),
    ]
    assert "Together, the findings reach the machine's memory of 64.0 GiB in about 92" in str(
        report
    )


@pytest.mark.parametrize(
    ("columns", "second_host", "seconds"),
    [
        ({"anon": LEAKING}, "a", 1000),
        ({"anon": LEAKING}, "b", 2000),
        ({"descriptors": 5 * T}, "a", 167),
    ],
)
def test_ranks_run_out_sooner_together_only_of_what_they_share(columns, second_host, seconds):
    ranks = (recording(T, process(**columns), host=host) for host in ("a", second_host))
    assert make_report(*ranks).seconds_left == pytest.approx(seconds, rel=0.02)


def test_the_peak_counts_a_shared_page_once():
    peaking = (100 + 50 * (abs(T - 20) < 1)) * MIB
    tree = process(pss_anon=peaking), *workers(pss_anon=100 * MIB, pss_shared=MIB)
    assert make_report(recording(T, *tree)).to_dict()["peak_memory"] == 352 * MIB


def test_time_left_is_until_the_limit_that_comes_first():
    def first(columns, **job):
        finding = make_report(recording(T, process(**columns), **job)).findings[0]
        return finding.limit, pytest.approx(finding.seconds_left, rel=0.05)

    heap, shared = {"anon": LEAKING}, {"shared": LEAKING, "shared_mapped": LEAKING}
    assert first(heap) == ("the machine's memory of 64.0 GiB", 2000)
    cgroup = {"cgroup_limit": 2048 * MIB, "memory_left": 500 * MIB}
    assert first(heap, **cgroup) == ("the cgroup's limit of 2.0 GiB", 100)
    assert first(shared, shm_left=50 * MIB) == ("the size of /dev/shm", 10)
    assert first(shared | {"descriptors": 10 * T}) == ("the limit of 1,024 open files", 65)
    assert first({"threads": 2 * T}, tasks_left=600) == ("the limit on tasks", 300)


def test_steady_copying_is_copy_on_read_and_bursts_are_not():
    reading = make_report(recording(T, process(), *workers(copied=(2 * T - 150) * MIB)))
    assert reading.verdict == "copy-on-read"
    assert found(reading) == [("copy-on-read", "worker", None, 4, "MiB/s")]
    assert "safeclient.SharedList" in reading.findings[0].advice
    assert reading.findings[0].seconds_left is None

    collections = (20 * (T > 1) + 60 * (T > 22) - 150) * MIB
    assert make_report(recording(T, process(), *workers(copied=collections))).verdict == "stable"


def test_workers_that_copy_afresh_each_epoch_are_copy_on_read():
    copied = (T % 15 * 4 - 150) * MIB
    epochs = [workers(first=1 + 2 * n, alive=n == T // 15, copied=copied) for n in range(3)]
    report = make_report(recording(T, process(), *(worker for epoch in epochs for worker in epoch)))
    assert found(report) == [("copy-on-read", "worker", None, 8, "MiB/s")]


def test_files_in_shm_go_to_the_process_that_wrote_as_much():
    def job(written):
        busy = process(written=written * 20)
        return make_report(recording(T, busy, *workers(1, written=written), shm_files=3 * T * MIB))

    ours = job(written=3 * T * MIB)
    assert found(ours) == [("shared-memory", "worker", None, 3, "MiB/s")]
    assert "inferred" in ours.findings[0].advice
    others = job(written=1000 * T)
    assert others.verdict == "stable"
    assert "wrote too little" in " ".join(others.notes)


def test_a_leaking_heap_is_no_evidence_of_writing_another_jobs_files():
    job = recording(T, process(anon=LEAKING, written=LEAKING), shm_files=2 * T * MIB)
    assert found(make_report(job)) == [("heap", "main", None, 5, "MiB/s")]


@pytest.mark.parametrize("every", [1, 22])
def test_shared_memory_is_judged_however_seldom_it_was_read(every):
    def seldom(mib):
        return np.where(np.arange(len(T)) % every, np.nan, mib * MIB)

    def job(mib, kept):
        main = process(shared_mapped=seldom(mib * kept))
        return make_report(
            recording(T, main, *workers(1, written=mib * MIB), shm_files=seldom(mib))
        )

    assert found(job(3 * T, kept=True)) == [("shared-memory", "main", None, 3, "MiB/s")]
    assert found(job(3 * T, kept=False)) == [("shared-memory", "worker", None, 3, "MiB/s")]
    assert job(3 * np.minimum(T, 25), kept=True).verdict == "stable"


@pytest.mark.parametrize("leaker", ["rank", "worker"])
def test_ranks_that_crash_and_are_restarted_again_and_again_are_judged(leaker):
    t = times(np.random.default_rng(0), 600)
    anon = {"rank": 200 * MIB, "worker": 200 * MIB, leaker: (200 + t % 100 * 5) * MIB}
    tree = [process(0, "launcher")]
    for n in range(6):
        rank, alive = 1 + 2 * n, t // 100 == n
        tree.append(process(rank, "rank", 0, 0, alive, anon=anon["rank"]))
        tree.append(process(rank + 1, "worker", 0, rank, alive, anon=anon["worker"]))
    assert found(make_report(recording(t, *tree))) == [("heap", leaker, 0, 5, "MiB/s")]


def test_a_script_is_judged_though_another_follows_it():
    training = process(1, parent=0, alive=T < 26, anon=LEAKING)
    job = recording(T, process(0, "launcher"), training, process(2, parent=0, alive=T >= 26))
    assert [finding.pid for finding in make_report(job).findings] == [101]


def test_a_late_fork_for_a_checkpoint_is_not_the_start_of_the_work():
    job = recording(T, process(anon=LEAKING), *workers(1, alive=(T > 30) & (T < 33)))
    assert found(make_report(job)) == [("heap", "main", None, 5, "MiB/s")]


def test_start_up_lasts_until_the_first_worker():
    t = times(np.random.default_rng(0), 60)
    rank = process(0, "rank", 0, anon=np.minimum(t, 40) * 10 * MIB)
    assert make_report(recording(t, rank, *workers(alive=t > 40))).verdict == "stable"


def test_nodes_merge_to_the_worst_verdict_and_name_the_host():
    healthy = recording(T, process(0, "rank", 0), host="a")
    leaking = recording(T, process(0, "rank", 1, anon=LEAKING), host="b")
    short = recording(T[:20], process(0, "rank", 2), host="c")
    report = make_report(healthy, leaking, short)
    assert (report.verdict, [(f.host, f.rank) for f in report.findings]) == ("leak", [("b", 1)])
    assert "heap in rank 1 (pid 100 on b)" in str(report)
    assert any(note.startswith("c: The run was too short") for note in report.notes)
    assert make_report(healthy, short).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("hosts", "ranks", "names"),
    [
        ("ab", (0, 1), "a (similar for b)"),
        ("aa", (0, 1), "rank 0 on a (similar for rank 1 on a)"),
        ("aa", (0, 0), "recording 1 of a (similar for recording 2 of a)"),
    ],
)
def test_a_note_of_several_nodes_is_told_once_whatever_its_figures(hosts, ranks, names):
    nodes = (
        recording(T, process(0, "rank", rank, file=rate * T * MIB), host=host)
        for host, rank, rate in zip(hosts, ranks, (2, 3), strict=True)
    )
    (note,) = make_report(*nodes).notes
    assert note.startswith(f"{names}: RSS rose by")


def test_each_nodes_exit_status_is_told():
    nodes = [recording(T, process(), host=host) for host in "ab"]
    for node, status in zip(nodes, (1, 137), strict=True):
        node.add({"end": {"exited": True, "status": status}})
    assert make_report(*nodes).notes == (
        "a: The job failed with exit status 1.",
        "b: The job failed with exit status 137.",
    )


def test_a_kill_for_want_of_memory_is_noted():
    report = make_report(recording(T, process(), oom_kills=3 + (T > 30)))
    assert "memory ran out" in " ".join(report.notes)
    assert not make_report(recording(T, process(), oom_kills=3)).notes


def test_the_json_has_its_promised_fields():
    fields = make_report(recording(T, process(0, "rank", 3, anon=LEAKING))).to_dict()
    assert (fields["format"], fields["verdict"]) == (1, "leak")
    promised = {"cause": "heap", "role": "rank", "rank": 3, "pid": 100, "rate": 5, "unit": "MiB/s"}
    assert promised.items() <= fields["findings"][0].items()
