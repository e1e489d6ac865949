import numpy as np
import pytest

from safeclient.probe._collect.headroom import may_meet_a_limit
from tests.probe.synthetic import MIB, process, recording, times

T = times(np.random.default_rng(0), 7200)
LEFT = {"memory_left": 10_000 * MIB, "shm_left": 1000 * MIB, "tasks_left": 1000, "cuda_left": 2**30}


@pytest.mark.parametrize(
    ("columns", "job"),
    [
        ({"anon": 3 * T * MIB}, {}),
        ({"anon": 3 * np.maximum(T - 6900, 0) * MIB}, {}),
        ({"anon": T // 1800 * 5400 * MIB}, {}),
        ({"copied": 3 * T * MIB}, {}),
        ({"shared_mapped": T * MIB / 3}, {}),
        ({}, {"shm_files": T * MIB / 3}),
        ({"cuda": T * MIB / 3}, {}),
        ({"threads": T / 3}, {}),
        ({"descriptors": T / 10}, {}),
    ],
)
def test_growth_that_meets_a_limit_within_the_hour_is_checked(columns, job):
    assert may_meet_a_limit(recording(T, process(**columns), **LEFT, **job), 3600)


def test_a_job_that_is_far_from_its_limits_is_not():
    busy = process(anon=(500 + T % 60) * MIB, descriptors=50 + T % 9, threads=8 + T % 2)
    assert not may_meet_a_limit(recording(T, busy, **LEFT), 3600)
