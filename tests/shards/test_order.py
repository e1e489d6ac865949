"""The order and the steps, with no data behind them."""

import collections
import hashlib
import itertools
import random

import numpy as np
import pytest

from safeclient._shards.index import block_size_for
from safeclient._shards.order import BlockShuffle, Order, SampleShuffle, shuffle_blocks
from safeclient._shards.schedule import Schedule, Split, quotas_for

MIB = 2**20


def bounds_of(sizes):
    return np.cumsum([0, *sizes])


def whole(order, number=0):
    return order.at(number, np.arange(order.count))


def random_order(chance):
    bounds = bounds_of([chance.randint(1, 40) for _ in range(chance.randint(1, 30))])
    count, lanes, seed = int(bounds[-1]), 2 ** chance.randint(0, 6), chance.getrandbits(64)
    lanes = lanes if lanes <= count else 1
    return chance.choice(
        [Order(count), SampleShuffle(count, lanes, seed), BlockShuffle(bounds, lanes, seed)]
    )


def batches(schedule, epoch, steps, split):
    """One rank's (source, index) pairs in each step."""
    sources, indices, bounds = schedule.stretch(epoch, steps, split)
    pairs = list(zip(sources.tolist(), indices.tolist(), strict=True))
    return [pairs[a:b] for a, b in itertools.pairwise(bounds)]


@pytest.mark.parametrize("mixes_samples", [True, False])
def test_each_sample_comes_once_through_resumes_on_other_ranks_and_batch_sizes(mixes_samples):
    for seed in range(60):
        chance = random.Random(seed)
        orders = [random_order(chance) for _ in range(chance.randint(1, 4))]
        schedule = Schedule(orders, [order.count for order in orders], mixes_samples, seed)
        epoch, positions, seen = chance.randint(0, 3), [0] * len(schedule.queues), []
        while positions != list(schedule.queues):
            split = Split(chance.randint(1, 9), 0, chance.randint(1, 7), False)
            left = [length - at for length, at in zip(schedule.queues, positions, strict=True)]
            if not all(map(split.can_share, left)):
                continue
            steps = list(schedule.steps(epoch, positions, split))
            assert len(steps) == sum(map(split.count_steps, left))
            steps = steps[: chance.randint(1, 12)]
            for rank in range(split.ranks):
                for batch in batches(schedule, epoch, steps, split._replace(rank=rank)):
                    assert 1 <= len(batch) <= split.batch_size
                    seen += batch
            for step in steps:
                positions[step.queue] += step.size
        wanted = [(at, index) for at, order in enumerate(orders) for index in range(order.count)]
        assert sorted(seen) == wanted, seed


def test_a_step_has_the_same_samples_on_any_number_of_ranks():
    orders = [BlockShuffle(bounds_of([7] * 50), 8, 1), SampleShuffle(123, 1, 2)]
    schedule = Schedule(orders, [350, 123], True, 0)

    def steps_of(batch_size, ranks):
        splits = [Split(batch_size, rank, ranks, True) for rank in range(ranks)]
        steps = list(schedule.steps(0, [0], splits[0]))
        by_rank = [batches(schedule, 0, steps, split) for split in splits]
        return [sorted(itertools.chain(*step)) for step in zip(*by_rank, strict=True)]

    assert steps_of(12, 1) == steps_of(4, 3) == steps_of(3, 4) == steps_of(1, 12)


def test_a_short_last_step_borrows_so_that_no_rank_is_left_out():
    schedule = Schedule([Order(17)], [17], True, None)
    assert [step.size for step in schedule.steps(0, [0], Split(2, 0, 4, False))] == [8, 5, 4]
    assert [step.size for step in schedule.steps(0, [0], Split(2, 0, 4, True))] == [8, 8]
    assert not Split(1, 0, 4, False).can_share(17)


def test_weights_hold_in_every_batch_and_each_source_goes_through_whole_passes():
    orders = [BlockShuffle(bounds_of([10] * 90), 8, 1), SampleShuffle(100, 1, 2)]
    schedule = Schedule(orders, quotas_for([900, 100], [7, 3]), True, 0)
    split, by_source = Split(10, 0, 1, False), [[], []]
    for epoch in range(3):
        for batch in batches(schedule, epoch, list(schedule.steps(epoch, [0], split)), split):
            assert sum(source for source, _ in batch) == 3
            for source, index in batch:
                by_source[source].append(index)
    for indices, count in zip(by_source, [900, 100], strict=True):
        passes = [indices[at : at + count] for at in range(0, len(indices) - count + 1, count)]
        assert len(passes) >= 2
        assert all(sorted(each) == list(range(count)) for each in passes)
        assert passes[0] != passes[1]


@pytest.mark.parametrize("count", [3, 4])
def test_all_orders_of_a_few_samples_are_about_equally_likely(count):
    orders = collections.Counter(tuple(whole(SampleShuffle(count, 1, seed))) for seed in range(480))
    expected = 480 / len(list(itertools.permutations(range(count))))
    assert len(orders) == 480 / expected
    assert sum((seen - expected) ** 2 / expected for seen in orders.values()) < 2.5 * len(orders)


def blocks_of_nodes(bounds, nodes, batch, epoch=0):
    order = shuffle_blocks(bounds, (len(bounds) - 1) * MIB // 2, 1, 7)
    schedule = Schedule([order], [order.count], True, 7)
    splits = [Split(batch, node, nodes, False) for node in range(nodes)]
    steps = list(schedule.steps(epoch, [0], splits[0]))
    indices = [schedule.stretch(epoch, steps, split).indices for split in splits]
    return [set(bounds.searchsorted(each, "right").tolist()) for each in indices]


@pytest.mark.parametrize(("nodes", "batch", "most"), [(8, 64, 1.03), (8, 2, 1.03), (7, 64, 1.15)])
def test_a_block_goes_to_about_one_node_and_to_the_same_one_in_the_next_epoch(nodes, batch, most):
    bounds = bounds_of(np.random.default_rng(0).integers(12, 20, 4096))
    first, second = blocks_of_nodes(bounds, nodes, batch), blocks_of_nodes(bounds, nodes, batch, 1)
    assert sum(map(len, first)) <= most * 4096
    assert all(len(a & b) > 0.98 * len(b) for a, b in zip(first, second, strict=True))


def accuracy_after(indices, points, labels, held_out):
    """One epoch of softmax regression."""
    weights = np.zeros((points.shape[1], labels.max() + 1), np.float32)
    for batch in np.array_split(indices, len(indices) // 128):
        scores = points[batch] @ weights
        errors = np.exp(scores - scores.max(1, keepdims=True))
        errors /= errors.sum(1, keepdims=True)
        errors[np.arange(len(batch)), labels[batch]] -= 1
        weights -= points[batch].T @ errors / len(batch)
    return ((held_out[0] @ weights).argmax(1) == held_out[1]).mean()


def test_training_on_data_sorted_by_class_does_as_well_as_with_a_full_shuffle():
    chance, classes, each = np.random.default_rng(0), 50, 1024
    centres = chance.normal(size=(classes, 32)).astype(np.float32) * 0.55
    labels, test_labels = np.repeat(np.arange(classes), each), chance.integers(0, classes, 5000)
    points = centres[labels] + chance.normal(size=(len(labels), 32)).astype(np.float32)
    held_out = centres[test_labels] + chance.normal(size=(5000, 32)), test_labels

    def accuracy(orders):
        return np.mean([accuracy_after(order, points, labels, held_out) for order in orders])

    size = len(labels) * 2**15  # as if they were images of 32 KiB
    bounds = np.arange(0, len(labels) + 1, block_size_for(size) // 2**15)
    ours = accuracy(whole(shuffle_blocks(bounds, size, 1, seed)) for seed in range(3))
    full = accuracy(chance.permutation(len(labels)) for _ in range(3))
    by_class = accuracy([whole(BlockShuffle(np.arange(0, len(labels) + 1, each), 1, 0))])
    assert ours > full - 0.025
    assert by_class < full - 0.2


def test_the_order_of_version_1_never_changes():
    """Saved states name positions in it."""
    sizes = [5 + number * 7 % 11 for number in range(3000)]
    orders = [
        shuffle_blocks(bounds_of(sizes), size, share, 11)
        for size, share in [(MIB, 1), (1500 * MIB, 1), (1500 * MIB, 0.1), (10**11, 1), (10**12, 1)]
    ]
    assert [order.lanes for order in orders] == [1, 128, 32, 64, 8]
    digest = hashlib.sha256()
    for mixes_samples in True, False:
        quotas = quotas_for([order.count for order in orders], [5, 1, 2, 3, 0.5])
        schedule, split = Schedule(orders, quotas, mixes_samples, 3), Split(64, 1, 3, False)
        steps = list(schedule.steps(2, [0] * len(schedule.queues), split))
        digest.update(repr(batches(schedule, 2, steps, split)).encode())
    assert digest.hexdigest()[:16] == "634589d686d55b4b"
