"""A pool is no growth, and hides none."""

import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe.synthetic import process, recording, times, with_agent

T = times(np.random.default_rng(0))


def judge(*processes):
    report = make_report(recording(T, *processes, agent="on"))
    return report.verdict, [(finding.cause, round(finding.rate)) for finding in report.findings]


def requests_in_flight(seed):
    """Many in the first epoch, then few, and then more and more as the machine gets busy."""
    random = np.random.default_rng(seed)
    busy_from = random.uniform(12, 34)
    mean = np.interp(T, (0, 7, 9, busy_from, 40), (55, 55, 8, 8, random.uniform(30, 60)))
    return (mean + random.normal(0, 5, len(T))).clip(0, 64).round()


@pytest.mark.parametrize("seed", range(12))
def test_a_pool_that_fills_and_empties_with_the_load_is_stable(seed):
    assert judge(process(descriptors=44 + requests_in_flight(seed))) == ("stable", [])


@pytest.mark.parametrize("seed", range(4))
def test_a_leak_beside_such_a_pool_is_found(seed):
    leaking = process(descriptors=44 + requests_in_flight(seed) + 5 * T)
    assert judge(leaking)[0] == "leak"


@pytest.mark.parametrize("seed", range(4))
def test_a_slow_leak_under_a_pool_of_its_size_is_found(seed):
    in_flight = np.random.default_rng(seed).integers(0, 30, len(T))
    assert judge(process(descriptors=44 + in_flight + T)) == ("leak", [("file-descriptors", 1)])


@pytest.mark.parametrize(
    ("count", "pooled", "cause"),
    [
        ("descriptors", "reused_sockets", "file-descriptors"),
        ("threads", "pooled_threads", "threads"),
    ],
)
def test_even_steps_to_the_end_are_a_leak_unless_a_pool_takes_them(count, pooled, cause):
    def job(in_pool, leaked):
        columns = {count: 10 + in_pool + leaked, pooled: in_pool, "executors": 1}
        return judge(with_agent(**columns))

    steps = T // 1
    assert job(steps, 0) == ("stable", [])
    assert job(0, steps) == ("leak", [(cause, 1)])
    assert job(steps, steps) == ("leak", [(cause, 2)])
    assert job(20 * steps, 0) == ("leak", [(cause, 20)])


def test_more_and_more_pools_are_a_leak():
    executors = with_agent(threads=1 + 4 * (T // 4), pooled_threads=4 * (T // 4), executors=T // 4)
    assert judge(executors) == ("leak", [("threads", 1)])


def test_the_pipes_of_a_last_evaluation_are_stable():
    pipes = np.interp(T, (34, 38), (0, 15)).round() + np.random.default_rng(0).integers(
        0, 3, len(T)
    )
    assert judge(process(descriptors=60 + pipes, children=2 + 2 * (T > 35))) == ("stable", [])
    assert judge(process(descriptors=60 + pipes, children=2))[0] == "inconclusive"
