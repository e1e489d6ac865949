import random

import pytest

from safeclient import Cache
from safeclient._cache import eviction, maintenance
from safeclient._cache.ledger.repair import repair
from safeclient._concurrency.fork import ProcessLocal
from tests.cache.simulation import (
    MOVING_SETS,
    Model,
    lru_misses,
    mixed_chunks,
    moving_set,
    passes_over_chunks,
    shuffled,
    with_validation,
)
from tests.cache.support import KIB, audit, blocks, fill, get, room_for
from tests.processes import in_children

SIZE = 40 * KIB
OBJECTS = 600


@pytest.fixture(autouse=True)
def seeded_sampling(monkeypatch):
    monkeypatch.setattr(eviction, "_random", ProcessLocal(lambda: random.Random(0)))
    # It runs by the clock, and draws numbers too.
    monkeypatch.setattr(eviction, "_CLEANUP_EVERY", 3600)


def epochs(cache, dataset, count, repeats=1):
    """The share of each epoch's objects that needed no download."""
    chance, rates = random.Random(dataset), []
    for _ in range(count):
        names = [f"{dataset}-{number}" for number in chance.sample(range(OBJECTS), OBJECTS)]
        misses = sum(get(cache, name, SIZE) for name in names for _ in range(repeats))
        rates.append(1 - misses / OBJECTS)
    return rates


@pytest.mark.parametrize("share", [0.25, pytest.param(0.5, marks=pytest.mark.long)])
def test_shuffled_epochs_hit_near_the_optimum_and_follow_a_change_of_dataset(tmp_path, share):
    cache = Cache(tmp_path, int(share * OBJECTS * SIZE))
    assert min(epochs(cache, "first", 3)[1:]) >= 0.9 * share
    assert epochs(cache, "second", 3)[2] >= 0.9 * share


def in_steps(cache, steps, size=lambda name: 4 * KIB):
    """The share of bytes that were hits, when each step's hits come before all of its misses."""
    hit = total = 0
    for step in steps:
        missed = [name for name in step if cache._store.peek(name) is None]
        for name in missed:
            get(cache, name, size(name))
        total += sum(map(size, step))
        hit += sum(map(size, step)) - sum(map(size, missed))
    return hit / total


def quarter_of(sizes):
    return 32 * KIB + sum(blocks(size) + 410 for size in sizes) // 4


# A step is what all ranks read at once, so many pairs of ranks and batch make the same one.
STEPS = sorted({ranks * batch for ranks in (1, 2, 3, 4, 8) for batch in (1, 8, 64, 256, 512)})


@pytest.mark.parametrize(
    "step", [n if n in {1, 64, 4096} else pytest.param(n, marks=pytest.mark.long) for n in STEPS]
)
def test_simulated_ranks_in_lock_step_hit_near_the_optimum_in_any_order_of_replies(step):
    for order in "hits first", "hits among the first misses":
        model = Model(1024, order)
        rates = [
            model.hit_rate(shuffled(data, 4096, step, seed)) for seed, data in enumerate("aabbb")
        ]
        assert min(rates[1], rates[4]) >= 0.225, (order, rates)


@pytest.mark.parametrize("step", [1, 512])
def test_simulated_lock_step_needs_no_ghosts(step):
    model = Model(400, "hits first", remembers=False)
    rates = [model.hit_rate(shuffled(data, 4000, step, seed)) for seed, data in enumerate("aaabb")]
    assert min(rates[1], rates[2], rates[4]) >= 0.09


@pytest.mark.parametrize("step", [1, 512])
@pytest.mark.parametrize("datasets", ["abb", "aabaa", "aabbaa"])
def test_simulated_short_runs_and_returns_hit_from_their_second_epoch(datasets, step):
    model = Model(1024, "hits first")
    rates = [model.hit_rate(shuffled(data, 4096, step, seed)) for seed, data in enumerate(datasets)]
    assert rates[-1] >= 0.225, rates


@pytest.mark.parametrize("objects", [400, 900, 2000])
def test_simulated_training_between_validations_does_not_flush_the_validation_set(objects):
    model, validation = Model(1000, "hits first"), shuffled("validation", objects, 8, 0)
    kept = min(objects, 1000)
    best = (kept * 10 + 1000 - kept) / (4000 + objects * 10)
    epochs = (with_validation(shuffled("a", 4000, 8, n), validation, 10) for n in range(3))
    rates = [model.hit_rate(steps) for steps in epochs]
    assert min(rates[1:]) >= 0.9 * best, rates


@pytest.mark.parametrize("pattern", MOVING_SETS)
@pytest.mark.parametrize(("size", "reads"), [(16, 5), (60, 2), (100, 4)])
def test_simulated_moving_sets_miss_little_more_than_under_lru(pattern, size, reads):
    model = Model(200, "hits first")
    epochs = [moving_set(pattern, 800, size, reads, seed) for seed in range(3)]
    for steps, under_lru in zip(epochs, lru_misses(200, epochs), strict=True):
        assert model.misses(steps) <= 1.25 * under_lru


def test_simulated_shuffled_epochs_hit_again_after_a_moving_set():
    model = Model(400, "hits first")
    model.misses(moving_set(passes_over_chunks, 1600, 300, 3, 0))
    rates = [model.hit_rate(shuffled("a", 1600, 8, seed)) for seed in range(3)]
    assert rates[2] >= 0.225, rates


@pytest.mark.parametrize(
    ("pattern", "count", "room", "size", "reads"),
    [
        (mixed_chunks, 60, 20, 6, 20),
        *(pytest.param(p, 800, 200, 60, 4, marks=pytest.mark.long) for p in MOVING_SETS),
    ],
)
def test_a_moving_set_is_downloaded_about_once(tmp_path, pattern, count, room, size, reads):
    cache = Cache(tmp_path, quarter_of([4 * KIB] * 4 * room))
    for seed in range(3):
        steps = moving_set(pattern, count, size, reads, seed)
        assert sum(get(cache, name, 4 * KIB) for (name,) in steps) <= 1.25 * count
    audit(cache)


@pytest.mark.long
def test_real_steps_keep_their_hits_through_a_recount_and_changes_of_dataset(tmp_path):
    cache = Cache(tmp_path, quarter_of([4 * KIB] * 800))
    rates = []
    for seed, data in enumerate("aaaabbbaa"):
        if seed == 3:
            maintenance.run(cache._store, repair)
        rates.append(in_steps(cache, shuffled(data, 800, 400, seed)))
    assert min(rates[n] for n in (1, 2, 3, 5, 6, 8)) >= 0.225, rates
    audit(cache)


@pytest.mark.long
def test_mixed_sizes_hit_near_the_optimum_in_bytes(tmp_path):
    chance = random.Random(0)
    sizes = {f"a/{n}": min(int(chance.lognormvariate(8.5, 2)), 400 * KIB) for n in range(2500)}
    cache = Cache(tmp_path, quarter_of(sizes.values()))
    rates = [in_steps(cache, shuffled("a", 2500, 64, seed), sizes.get) for seed in range(3)]
    assert min(rates[1:]) >= 0.225, rates


@pytest.mark.long
@pytest.mark.parametrize(("objects", "times"), [(40, 10), (200, 1)])
def test_a_validation_set_hits_near_the_optimum(tmp_path, objects, times):
    cache = Cache(tmp_path, quarter_of([4 * KIB] * 800))
    validation = shuffled("validation", objects, 8, 0)
    best = (objects * times + 200 - objects) / (800 + objects * times)
    epochs = (with_validation(shuffled("a", 800, 8, n), validation, times) for n in range(3))
    rates = [in_steps(cache, steps) for steps in epochs]
    assert min(rates[1:]) >= 0.9 * best, rates


def test_a_small_dataset_moves_into_a_full_cache(tmp_path):
    cache = Cache(tmp_path, quarter_of([4 * KIB] * 800))
    for seed in range(2):
        in_steps(cache, shuffled("a", 800, 8, seed))
    assert [in_steps(cache, shuffled("b", 50, 8, seed)) for seed in range(3)][2] >= 0.9


def test_forked_workers_sample_different_entries(monkeypatch):
    monkeypatch.undo()
    eviction._random.get()
    assert len(set(in_children(4, lambda: eviction._random.get().random()))) == 4


@pytest.mark.long
def test_ranks_that_read_the_same_samples_do_not_spoil_the_policy(tmp_path):
    cache = Cache(tmp_path, OBJECTS * SIZE // 4)
    assert epochs(cache, "data", 3, repeats=8)[2] >= 0.9 / 4


@pytest.mark.long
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


@pytest.fixture
def in_its_third_epoch(tmp_path):
    epochs(cache := Cache(tmp_path, OBJECTS * SIZE // 4), "data", 2)
    return cache


def test_shuffled_epochs_write_few_of_their_misses(in_its_third_epoch):
    cache, written = in_its_third_epoch, 0
    before = cache.stats()
    for name in (f"data-{number}" for number in random.Random(3).sample(range(OBJECTS), OBJECTS)):
        written += get(cache, name, SIZE) and cache._store.has(name)
    misses = cache.stats().misses - before.misses
    assert 0 < written < misses / 4
    assert misses + cache.stats().hits - before.hits == OBJECTS
    audit(cache)


def test_an_object_that_was_not_written_is_stored_for_its_second_reader(in_its_third_epoch):
    downloads = [
        sum(get(in_its_third_epoch, f"new-{n}", SIZE) for _ in range(8)) for n in range(99)
    ]
    assert max(downloads) == 2
    assert set(downloads[-50:]) == {1}


def test_large_objects_after_small_ones_are_written(in_its_third_epoch):
    cache, size = in_its_third_epoch, 1100 * KIB
    written = [get(cache, f"large-{n}", size) and cache._store.has(f"large-{n}") for n in range(6)]
    assert written[1:] == [True] * 5
