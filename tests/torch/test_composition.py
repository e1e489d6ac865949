"""Joined, split, subclassed and wrapped datasets: the same items, at once, by one GET each."""

# ruff: noqa: E402
import itertools
import logging
import pickle
import random
import threading
import types

import pytest

import safeclient
from tests.processes import eventually, in_child, in_threads
from tests.torch.support import flat, gets, numbered, only_together

torch = pytest.importorskip("torch")
from torch.utils.data import (
    DataLoader,
    Dataset,
    StackDataset,
    Subset,
    random_split,
)

from safeclient.torch import ConcatDataset, PrefetchBatchSampler, S3Dataset

pytestmark = pytest.mark.usefixtures("no_stalls")


@pytest.fixture
def pair(scripted):
    return S3Dataset(numbered(scripted, 16), int), S3Dataset(numbered(scripted, 16, first=16), int)


class Wrapper(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.transform(self.dataset[index])

    def transform(self, item):
        return -item


class Forwarding(Wrapper):
    def __getattr__(self, name):
        return getattr(self.dataset, name)


class AsAdvised(Wrapper):
    def __getitems__(self, indices):
        return [self.transform(item) for item in self.dataset.__getitems__(indices)]


class Backwards(Wrapper):
    def __getitem__(self, index):
        return self.dataset[len(self) - 1 - index]


class First(AsAdvised):
    def transform(self, item):
        return item[0]


class NegatingSubset(Subset):
    def __init__(self, dataset, indices):  # as torch before 2.10 allows
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index):
        return -super().__getitem__(index)


class NegatingConcat(ConcatDataset):
    def __getitem__(self, index):
        return -super().__getitem__(index)


class SubsetAsTorchAdvises(NegatingSubset):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Slotted:
    __slots__ = ("dataset", "unset")
    __init__, __len__ = Wrapper.__init__, Wrapper.__len__

    def __getitem__(self, index):
        return -self.dataset[index]


class InheritingSlots(Slotted):
    __slots__ = ()


class Intercepting(Wrapper):
    def __getattribute__(self, name):
        try:
            return super().__getattribute__(name)
        except AttributeError:
            return getattr(self.dataset, name)


def split(dataset):
    return random_split(dataset, [0.75, 0.25], torch.Generator().manual_seed(0))[0]


COMPOSITIONS = {
    "a + b": lambda a, b: a + b,
    "three": lambda a, b: a + Subset(b, range(8)) + Subset(b, range(8, 16)),
    "split of a sum": lambda a, b: split(a + b),
    "sum of splits": lambda a, b: ConcatDataset([split(a), split(split(b))]),
    "with a list": lambda a, b: a + [100, 101] + b,  # noqa: RUF005
    "forwarding": lambda a, b: Forwarding(a),
    "forwarding in a split": lambda a, b: split(Forwarding(a)),
    "a plain wrapper": lambda a, b: Wrapper(split(a)),
    "forwarding a sum": lambda a, b: Forwarding(Forwarding(ConcatDataset([a]))),
    "forwarding in a stack": lambda a, b: First(StackDataset(Forwarding(a), range(16))),
    "as advised": lambda a, b: AsAdvised(split(a + b)),
    "advised in a sum": lambda a, b: ConcatDataset([AsAdvised(a)]),
    "subclass of the sum": lambda a, b: NegatingConcat([a]),
    "subclass of a subset": lambda a, b: SubsetAsTorchAdvises(a, range(15, 0, -2)),
    "with slots": lambda a, b: InheritingSlots(a),
}


@pytest.mark.parametrize("compose", COMPOSITIONS.values(), ids=COMPOSITIONS)
def test_a_composition_gives_its_own_items_at_once(scripted, pair, compose, caplog):
    dataset = compose(*pair)
    expected = [dataset[index] for index in range(len(dataset))]
    wanted = gets(scripted)
    scripted.forget()
    barrier = only_together(scripted, wanted.total())
    assert flat(DataLoader(dataset, 64)) == expected
    assert (gets(scripted), barrier.broken, caplog.messages) == (wanted, False, [])


def test_a_wrapper_of_several_datasets_fetches_those_that_it_reads_at_once(scripted, pair, caplog):
    class Paired(Wrapper):
        def __getitem__(self, index):
            return 100 * self.dataset[index] + self.partners[index]

    paired = Paired(pair[0])
    paired.partners, paired.unread = pair[1], S3Dataset(numbered(scripted, 16, first=32), int)
    assert flat(DataLoader(paired, 16)) == [101 * n + 16 for n in range(16)]
    assert (gets(scripted).total(), caplog.messages) == (32, [])


def test_a_sum_is_torchs_and_survives_a_pickle(pair):
    joined = pair[0] + pair[1]
    assert isinstance(joined, torch.utils.data.ConcatDataset)
    assert b"safeclient.torch._" not in pickle.dumps(joined)
    assert pickle.loads(pickle.dumps(joined)).__getitems__([31, -1, 0]) == [31, 31, 0]
    with pytest.raises(IndexError):
        joined.__getitems__([32])


class Reversed(S3Dataset):
    def __getitem__(self, index):
        return super().__getitem__(self.index_for(index))

    def index_for(self, key):
        return len(self) - 1 - key


class EveryOther(S3Dataset):
    def __len__(self):
        return len(self.urls) // 2

    def __getitem__(self, index):
        return super().__getitem__(2 * index)

    def index_for(self, key):
        return 2 * key


class Scaled(S3Dataset):
    lock = threading.Lock()

    def __getitem__(self, key):
        with self.lock:
            index, self.scale = key
            return super().__getitem__(index) * self.scale

    def index_for(self, key):
        return key[0]


class Named(S3Dataset):
    def __getitem__(self, key):
        return super().__getitem__(key["at"])

    def index_for(self, key):
        return key["at"]


@pytest.mark.parametrize(
    "kind, keys, expected",
    [
        (Reversed, range(32), range(31, -1, -1)),
        (EveryOther, range(16), range(0, 32, 2)),
        (Scaled, [(n, n % 3) for n in range(32)], [n * (n % 3) for n in range(32)]),
        (Named, [{"at": n} for n in range(32)], range(32)),
    ],
)
def test_a_subclass_may_turn_any_key_into_an_index(scripted, kind, keys, expected):
    dataset = kind(numbered(scripted, 32), int)
    barrier = only_together(scripted, len(keys))
    assert flat(DataLoader(dataset, len(keys), sampler=keys)) == list(expected)
    assert (gets(scripted).total(), barrier.broken) == (len(keys), False)


def test_a_subclass_that_passes_its_key_on_runs_once_for_each_sample(scripted):
    calls = []

    class Pairs(S3Dataset):
        def __getitem__(self, index):
            calls.append(index)
            return super().__getitem__(index) * 100 + super().__getitem__(31 - index)

    assert flat(DataLoader(Pairs(numbered(scripted, 32), int), 8)) == [
        99 * n + 31 for n in range(32)
    ]
    assert (calls, gets(scripted).total()) == (list(range(32)), 64)


def test_a_random_choice_keeps_its_numbers_and_is_warned_of(scripted, caplog):
    class Chosen(S3Dataset):
        def __getitem__(self, index):
            return super().__getitem__(random.randrange(500) + int(torch.randint(500, ())))

    dataset = Chosen(numbered(scripted, 1000), int)

    def seeded(read):
        random.seed(1), torch.manual_seed(1)
        return read()

    expected = seeded(lambda: [dataset[n] for n in range(64)])
    scripted.forget()
    loader = DataLoader(dataset, 16, sampler=range(64), generator=torch.Generator())
    assert (seeded(lambda: flat(loader)), gets(scripted).total()) == (expected, 64)
    assert ["def index_for(self, key)" in each for each in caplog.messages] == [True]


@pytest.mark.parametrize("wrap", [Backwards, lambda a: ConcatDataset([Backwards(a)])])
def test_a_wrapper_that_reads_one_at_a_time_is_told_once_for_all_workers(scripted, tmp_path, wrap):
    dataset, log = wrap(S3Dataset(numbered(scripted, 96), int)), tmp_path / "log"

    def read():
        logging.getLogger("safeclient").addHandler(logging.FileHandler(log))
        [dataset[n] for n in range(40)], list(DataLoader(dataset, 1))
        assert not log.read_text()
        return [flat(DataLoader(dataset, 8, num_workers=2)) for _ in range(2)]

    assert in_child(read) == [[dataset[n] for n in range(96)]] * 2
    (warning,) = log.read_text().splitlines()
    assert type(dataset).__name__ in warning and "__getitems__" in warning


def test_threads_read_their_own_batches_of_one_dataset(scripted, pair):
    orders = [random.Random(seed).choices(range(16), k=64) for seed in range(4)]
    left = list(orders)

    def read():
        return flat(DataLoader(pair[0], batch_sampler=PrefetchBatchSampler(left.pop(), 4)))

    assert sorted(in_threads(4, read)) == sorted(orders)


class Batching(S3Dataset):
    def __getitems__(self, indices):
        return super().__getitems__(indices[::-1])[::-1]


SKIPPED = {
    "around a split": lambda a: split(Forwarding(split(a))),
    "around a split of another": lambda a: Forwarding(split(Forwarding(a))),
    "around one that batches": lambda a: Forwarding(AsAdvised(a)),
    "around a subset of it": lambda a: Forwarding(Subset(AsAdvised(a), range(8))),
    "in a subset": lambda a: Subset(Forwarding(AsAdvised(a)), range(8)),
    "inside one that batches": lambda a: AsAdvised(Forwarding(a)),
    "between two": lambda a: AsAdvised(Forwarding(AsAdvised(a))),
    "in a sum": lambda a: a + AsAdvised(Forwarding(AsAdvised(a))),
    "around a subclass that batches": lambda a: Forwarding(Batching(a.urls, int)),
}


@pytest.mark.parametrize("compose", SKIPPED.values(), ids=SKIPPED)
def test_a_wrapper_that_cannot_get_its_turn_is_refused(pair, compose, monkeypatch):
    dataset = compose(pair[0])
    with pytest.raises(safeclient.InvalidArgumentError, match=r"^Forwarding\S* would be passed"):
        list(DataLoader(dataset, 4))

    def as_the_error_says(self, indices):
        return [self[index] for index in indices]

    monkeypatch.setattr(Forwarding, "__getitems__", as_the_error_says, raising=False)
    batches = DataLoader(dataset, 4, collate_fn=list)
    assert [*itertools.chain(*batches)] == [dataset[n] for n in range(len(dataset))]


@pytest.mark.parametrize("around", [lambda wrapper: wrapper, split])
def test_so_is_one_that_forwards_by_getattribute(pair, around):
    with pytest.raises(safeclient.InvalidArgumentError, match=r"^Intercepting\S* would be passed"):
        list(DataLoader(around(Intercepting(pair[0])), 4))


def test_so_is_a_subclass_of_subset_that_torch_would_skip(pair):
    with pytest.raises(safeclient.InvalidArgumentError, match=r"^NegatingSubset\S* would be"):
        list(DataLoader(NegatingSubset(pair[0], range(8)), 4))


def test_a_forwarding_wrapper_gets_its_turn_beside_its_own_dataset(pair):
    both = DataLoader(StackDataset(Forwarding(pair[0]), pair[0]), 2, sampler=[1, 2])
    assert [each.tolist() for each in next(iter(both))] == [[-1, -2], [1, 2]]


def test_a_wrapper_gets_its_turn_once_and_with_no_loader_too(pair):
    class Clips(Forwarding):
        def __getitem__(self, index):
            return -sum(self.dataset.__getitems__([index, index + 1]))

    assert flat(DataLoader(Clips(pair[0]), 2, sampler=[1, 2])) == [-3, -5]
    assert Subset(Forwarding(pair[0]), [3, 5]).__getitems__([1, 0]) == [-5, -3]


@pytest.mark.parametrize("around", [lambda clips: clips, lambda clips: ConcatDataset([clips])])
def test_so_it_does_in_a_batch_that_one_item_asks_for(pair, around):
    class Clips(Wrapper):
        def __getitem__(self, index):
            return sum(self.dataset.__getitems__([index, index + 1]))

    clips = around(Clips(Subset(Forwarding(pair[0]), range(8))))
    assert flat(DataLoader(clips, 2, sampler=[1, 2])) == [-3, -5]


def test_so_it_does_under_a_loader_that_runs_inside_a_transform(pair):
    outer = S3Dataset(
        pair[1].urls, lambda _: flat(DataLoader(Forwarding(pair[0]), 2, sampler=[1, 2]))
    )
    assert outer.__getitems__([0]) == [[-1, -2]]


def test_torchs_own_sum_is_read_at_once(scripted, pair, caplog):
    first, second = Subset(pair[0], range(16)), Subset(pair[1], range(16))
    barrier = only_together(scripted, 20)
    assert flat(DataLoader(first + second + first, 20, drop_last=True)) == [*range(32), *range(8)]
    assert (barrier.broken, gets(scripted).total(), caplog.messages) == (False, 40, [])


class BackwardsWithHook(Backwards):
    def index_for(self, key):
        return len(self) - 1 - key


WRAPPED = {
    "plain": lambda a, b: Wrapper(a),
    "around a split": lambda a, b: Wrapper(Wrapper(split(a))),
    "in a split": lambda a, b: split(Wrapper(a)),
    "in a sum": lambda a, b: Wrapper(a) + Wrapper(b),
    "in our sum": lambda a, b: b + Wrapper(a),
    "around a stack": lambda a, b: First(StackDataset(Wrapper(a), b)),
    "with the hook": lambda a, b: BackwardsWithHook(a),
    "advised, around a split": lambda a, b: AsAdvised(split(a)),
    "forwarding": lambda a, b: split(Forwarding(a)),
}


@pytest.mark.parametrize("compose", WRAPPED.values(), ids=WRAPPED)
def test_the_look_ahead_survives_wrappers(scripted, pair, compose, caplog):
    dataset = compose(*pair)
    order = [n for pair in zip(range(16), range(16, 32), strict=True) for n in pair]
    order = [n for n in order if n < len(dataset)]
    expected = [dataset[index] for index in order]
    wanted = gets(scripted)
    scripted.forget()
    batches = iter(DataLoader(dataset, batch_sampler=PrefetchBatchSampler(order, 2)))
    head = [next(batches), next(batches)]
    eventually(lambda: gets(scripted) == wanted)
    assert flat([*head, *batches]) == expected
    assert (gets(scripted), caplog.messages) == (wanted, [])


def test_a_wrapper_that_changes_its_keys_is_right_and_is_told_of_the_hook(scripted, caplog):
    dataset = Backwards(S3Dataset(numbered(scripted, 32), int))
    loader = DataLoader(dataset, batch_sampler=PrefetchBatchSampler(range(32), 4))
    assert (flat(loader), gets(scripted).total()) == (list(range(31, -1, -1)), 32)
    assert ["index_for" in each for each in caplog.messages] == [True]


def test_a_dataset_that_is_reached_in_two_ways_is_fetched_once_for_each(scripted):
    whole = S3Dataset(numbered(scripted, 100), int)
    dataset = whole + Subset(AsAdvised(whole), range(50)) + Subset(AsAdvised(whole), range(50, 100))
    order = random.Random(0).sample(range(200), 200)
    loader = DataLoader(dataset, batch_sampler=PrefetchBatchSampler(order, 4))
    assert flat(loader) == [n if n < 100 else 100 - n for n in order]
    assert gets(scripted).total() == 200


@pytest.mark.parametrize("hint", [None, lambda self, key: 0])
def test_a_subclass_that_draws_its_indices_from_a_helper_loses_none(scripted, hint):
    class Planned(S3Dataset):
        index_for = hint or S3Dataset.index_for

        def __getitem__(self, index):
            return super().__getitem__(self.plan.left.pop())

    dataset = Planned(numbered(scripted, 32), int)
    dataset.plan = types.SimpleNamespace(left=list(range(32)))
    assert flat(DataLoader(dataset, 8)) == list(range(31, -1, -1))
