"""Start-up and pools are no leak, however slow the machine."""

import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe.synthetic import process, recording, times, with_agent

T = times(np.random.default_rng(0))


def steps(t, levels):
    """From each time on, its level."""
    return np.array(list(levels.values()))[np.searchsorted(list(levels), t, "right") - 1]


def with_role(made, **facts):
    return made[0] | facts, *made[1:]


def judge(t, *processes):
    report = make_report(recording(t, *processes, agent="on"))
    return report.verdict, [finding.cause for finding in report.findings]


def short_training(slowness, exit_seconds):
    """A rank imports for 25 s, trains for 5 s, evaluates with two more workers, and exits."""
    t = times(np.random.default_rng(0), (33 + exit_seconds) * slowness)
    at = t / slowness
    descriptors = {0: 3, 23.5: 10, 25.5: 33, 26.5: 58, 28: 60, 30: 62, 31: 66, 32: 72, 33: 8}
    rank = with_agent(
        in_use=15 * np.minimum(at, 25),
        modules=180 * np.minimum(at, 25),
        descriptors=steps(at, descriptors),
        threads=steps(at, {0: 2, 20: 3, 24: 6, 26.5: 8, 31.5: 10, 33: 2}),
        children=steps(at, {0: 0, 26.5: 2, 31.5: 4, 33: 0}),
        catches_sigint=at < 33.5,
    )
    workers = [
        process(1 + n, "worker", 0, 0, (at >= start) & (at < 33))
        for n, start in enumerate((26.5, 26.5, 31.5, 31.5))
    ]
    return recording(t, with_role(rank, role="rank", rank=0), *workers, agent="on")


@pytest.mark.parametrize("exit_seconds", [2, 9])
@pytest.mark.parametrize("slowness", [1, 2, 4])
def test_a_job_that_is_mostly_start_up_is_no_leak_wherever_it_is_cut(slowness, exit_seconds):
    job = short_training(slowness, exit_seconds)
    samples = job.samples
    for end in range(len(samples), len(samples) // 2, -len(samples) // 24):
        job.samples = samples[:end]
        assert not make_report(job).findings, samples[end - 1].time
        job.ending = {"exited": False, "running": True}


@pytest.mark.parametrize("role", ["launcher", "worker", "other"])
def test_the_imports_of_any_process_are_start_up(role):
    def job(imported):
        importing = with_agent(in_use=5 * T, modules=100 * np.minimum(T, imported))
        if role == "launcher":
            return judge(T, with_role(importing, role=role))
        return judge(T, process(), with_role(importing, id=1, role=role, parent=0))

    assert job(imported=40) == job(imported=28) == ("inconclusive", [])
    assert job(imported=15) == ("leak", ["heap"])


def test_a_helper_that_has_run_for_a_few_seconds_is_not_judged():
    def job(start):
        helper = process(1, "other", parent=0, alive=start < T, descriptors=3 * (T - start))
        return judge(T, process(), helper)

    assert job(start=27) == ("inconclusive", [])
    assert job(start=15) == ("leak", ["file-descriptors"])


def test_what_comes_with_more_workers_is_no_leak_and_hides_none():
    children = steps(T, {0: 0, 9: 1, 20: 2, 31: 3})
    pipes = 4 * steps(T, {0: 0, 8.7: 1, 14: 2, 19.7: 3, 26: 4, 30.7: 5, 37: 6})
    assert judge(T, process(children=children, descriptors=10 + pipes))[1] == []
    leaking = process(children=children, descriptors=10 + pipes + T)
    assert judge(T, leaking) == ("leak", ["file-descriptors"])


@pytest.mark.parametrize(("count", "cause"), [("threads", "threads"), ("children", "processes")])
def test_a_count_leaks_once_it_has_risen_often_or_by_more_than_a_pool_holds(count, cause):
    def job(levels):
        return judge(T, process(**{count: 5 + levels}))

    few = steps(T, {0: 0, 12: 3, 23: 7, 34: 10})
    assert job(few) == ("inconclusive", [])
    assert job(10 * few) == job(T // 4) == ("leak", [cause])


def test_buffers_that_fill_in_the_first_minute_are_no_leak():
    filling = np.interp(T, (0, 6, 12, 15, 22, 27, 33, 40), (0, 3, 3.5, 6, 6.5, 9, 9.5, 12))
    assert judge(T, with_agent(in_use=filling)) == ("inconclusive", [])
    assert judge(T, with_agent(in_use=0.3 * T)) == ("leak", ["heap"])
    assert judge(3 * T, with_agent(in_use=filling)) == ("leak", ["heap"])


def test_a_pool_that_empties_and_fills_again_leaks_only_past_its_earlier_level():
    # A worker's MiB every 4 s, before and after its server was restarted.
    before = [0, 4.8, 7.5, 10.1, 9.9, 9.8, 10.7, 11.2]
    after = [3.3, 3.3, 4.4, 7.1, 6.6, 6.9, 7.1, 7.6, 8.8, 10.2, 11, 11.3]
    t = times(np.random.default_rng(0), 76)
    mib = np.interp(t, range(0, 80, 4), before + after)
    assert judge(t, with_agent(in_use=mib)) == ("stable", [])
    assert judge(t, with_agent(in_use=mib + 0.4 * np.maximum(t - 32, 0))) == ("leak", ["heap"])
