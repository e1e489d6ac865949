import random

import pytest

from safeclient import Cache
from safeclient._cache import room
from tests.cache.support import KIB, fill, get, room_for
from tests.processes import in_children

SIZE = 40 * KIB
OBJECTS = 600


@pytest.fixture(autouse=True)
def seeded_sampling(monkeypatch):
    monkeypatch.setattr(room, "_random", random.Random(0))


def epochs(cache, dataset, count, repeats=1):
    """The share of each epoch's objects that needed no download."""
    chance, rates = random.Random(dataset), []
    for _ in range(count):
        names = [f"{dataset}-{number}" for number in chance.sample(range(OBJECTS), OBJECTS)]
        misses = sum(get(cache, name, SIZE) for name in names for _ in range(repeats))
        rates.append(1 - misses / OBJECTS)
    return rates


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_shuffled_epochs_hit_near_the_optimum_and_follow_a_change_of_dataset(tmp_path, share):
    cache = Cache(tmp_path, int(share * OBJECTS * SIZE))
    assert min(epochs(cache, "first", 3)[1:]) >= 0.9 * share
    assert epochs(cache, "second", 3)[2] >= 0.9 * share


def test_forked_workers_sample_different_entries(monkeypatch):
    monkeypatch.undo()
    assert len(set(in_children(4, room._random.random))) == 4


def test_ranks_that_read_the_same_samples_do_not_spoil_the_policy(tmp_path):
    cache = Cache(tmp_path, OBJECTS * SIZE // 4)
    assert epochs(cache, "data", 3, repeats=8)[2] >= 0.9 / 4


def test_skewed_reads_hit_as_often_as_under_lru(tmp_path):
    weights = [1 / rank for rank in range(1, OBJECTS + 1)]
    names = random.Random(0).choices(range(OBJECTS), weights, k=2500)
    hits = {}
    for policy in "auto", "lru":
        cache = Cache(tmp_path / policy, OBJECTS * SIZE // 10, policy)
        hits[policy] = sum(not get(cache, str(name), SIZE) for name in names)
    assert hits["auto"] >= 0.95 * hits["lru"]


def test_lru_evicts_the_least_recently_used(tmp_path):
    cache = Cache(tmp_path, room_for(3, 10 * KIB), "lru")
    assert [get(cache, name) for name in "abcadacb"] == [1, 1, 1, 0, 1, 0, 0, 1]


def test_thrashing_is_reported_once(tmp_path, caplog):
    cache = Cache(tmp_path, room_for(10, 100))
    fill(cache, 400, 100)
    assert "thrashes" not in caplog.text
    fill(cache, 400, 100, prefix="more")
    assert caplog.text.count("thrashes") == 1
