"""The verdict on one heap, over seeded series."""

import numpy as np
import pytest

from safeclient.probe._results import make_report
from tests.probe import synthetic

T = synthetic.times(np.random.default_rng(0))


def report(mib, t=T):
    return make_report(synthetic.heap_recording(t, mib))


def seeds(count, short):
    """Seeds go through the shapes in turn, so the first few use each."""
    return [pytest.param(n, marks=() if n < short else pytest.mark.long) for n in range(count)]


@pytest.mark.parametrize("seed", seeds(108, len(synthetic.HEALTHY) * len(synthetic.NOISES)))
def test_healthy_series_raise_no_alarm(seed):
    name, t, mib = synthetic.healthy(seed)
    assert report(mib, t).verdict != "leak", name


@pytest.mark.parametrize("seed", seeds(48, len(synthetic.LEAKS)))
def test_leaks_are_found_at_their_rate(seed):
    name, t, mib, rate = synthetic.leaking(seed)
    found = [finding.rate for finding in report(mib, t).findings]
    assert found == [pytest.approx(rate, rel=0.2)], name


@pytest.mark.parametrize("spike_seconds", [0.3, 1, 2, 3.5])
def test_a_straight_floor_leaks_however_tall_and_long_the_spikes_on_it(spike_seconds):
    result = report(300 + T + 600 * (spike_seconds > T % 7))
    assert [finding.rate for finding in result.findings] == [pytest.approx(1, rel=0.05)]


@pytest.mark.parametrize(
    "mib",
    [
        pytest.param(10 * np.minimum(T, 30), id="a buffer that is full after three quarters"),
        pytest.param(80 * (T > 14) + 80 * (T > 31), id="two allocations"),
        pytest.param(9 * (T % 21), id="two long teeth"),
        pytest.param(300 * (1 - np.exp(-T / 8)), id="a cache"),
        pytest.param(
            np.where(T % 1.5 < 0.75, 100, T + np.random.default_rng(0).uniform(0, 15, len(T))),
            id="a bounded pool that gets busier",
        ),
        pytest.param(5 * T * (T % 5 > 4), id="spikes that grow"),
        pytest.param(60 * np.clip(T - 37, 0, None), id="a checkpoint at the end"),
        pytest.param(
            np.interp(T, (0, 9, 12, 22, 25, 31, 34, 40), (0, 2, 6, 9, 26, 27, 31, 36)),
            id="an allocator that creeps by fits and starts",
        ),
    ],
)
def test_bounded_growth_is_stable(mib):
    assert report(300 + mib).verdict == "stable"


@pytest.mark.parametrize(
    ("mib", "why"),
    [
        (30 * np.clip(T - 32, 0, None), "began to grow shortly before the end"),
        (10 * np.minimum(T, 33.5), "stopped growing only shortly before the end"),
        (900 * (1 - np.exp(-T / 30)), "ever more slowly"),
    ],
)
def test_doubtful_growth_is_inconclusive_and_says_how_long_to_run(mib, why):
    result = report(100 + mib)
    assert result.verdict == "inconclusive"
    assert why in result.reason
    assert result.suggested_seconds == pytest.approx(120, abs=2)
    assert "Run for" in result.reason


def test_a_short_run_is_inconclusive_however_fast_it_grows():
    result = report(100 * T[T < 8], T[T < 8])
    assert (result.verdict, result.findings, result.smallest_leak) == ("inconclusive", (), None)
    assert result.suggested_seconds >= 45


@pytest.mark.parametrize("noise", [0, 10, 60])
def test_the_smallest_leak_is_about_what_the_run_can_show(noise):
    mib = 200 + np.random.default_rng(1).uniform(0, noise, len(T))
    smallest = report(mib).smallest_leak
    assert report(mib + 2 * smallest * T).verdict == "leak"
    assert report(mib + smallest / 3 * T).verdict == "stable"


def test_a_leak_no_larger_than_its_noise_is_mostly_found():
    noises = (np.random.default_rng(seed).normal(0, 8, len(T)) for seed in range(10))
    verdicts = [report(200 + 0.7 * T + noise).verdict for noise in noises]
    assert verdicts.count("leak") >= 8


def test_the_rate_is_that_of_the_longest_straight_stretch():
    noise = np.random.default_rng(0).normal(0, 3, len(T)) * (T < 27)
    mib = 300 + 5 * T + 0.4 * np.clip(T - 27, 0, None) + noise
    assert report(mib).findings[0].rate == pytest.approx(5.1, abs=0.15)


def test_a_leak_in_the_last_days_of_a_month_is_found():
    day = 86400
    t = synthetic.times(np.random.default_rng(0), 30 * day)
    epochs = 500 * (t / day * 3.7 % 1)
    result = report(4000 + epochs + 0.02 * np.clip(t - 26 * day, 0, None), t)
    assert [finding.rate for finding in result.findings] == [pytest.approx(0.02, rel=0.2)]
    assert report(4000 + 5000 * (t / day / 3.8 % 1), t).verdict == "stable"
