"""`Loader` in one process, which plays each rank in turn."""

import collections
import itertools
import json
import pickle
import random
import threading
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("torch")
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info, random_split

import safeclient
from safeclient import Cache, Fetcher
from safeclient._cli.main import main
from safeclient.torch import Loader, S3Dataset, ShardDataset
from testbed.disk import size_on_disk
from tests.processes import DEADLINE, eventually
from tests.shards.support import downloaded, flat, id_of, lines, put_shards, stored_size
from tests.torch.support import gets, numbered
from tests.zygote import preloaded

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def data(scripted):
    """1,000 samples in about 60 blocks."""
    return ShardDataset(put_shards(scripted, "data", [300, 1, 450, 249], size=200), id_of)


def ranks_of(count, *arguments, **named):
    return [Loader(*arguments, rank=rank, world_size=count, **named) for rank in range(count)]


def in_lock_step(loaders, steps=None):
    """Each step's batches. All ranks must end together."""
    together = zip(*loaders, strict=True)
    return [[batch.tolist() for batch in step] for step in itertools.islice(together, steps)]


def samples_in(steps):
    return [sample for step in steps for sample in flat(step)]


def test_without_shuffle_it_gives_what_a_dataloader_gives(data):
    loader = Loader(data, 64)
    theirs = [batch.tolist() for batch in torch.utils.data.DataLoader(data, 64)]
    assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in loader] == theirs
    assert len(loader) == len(theirs)


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 7), (3, 111), (8, 1), (7, 2)])
def test_each_sample_comes_once_an_epoch_in_as_many_steps_as_len_says(data, ranks, batch_size):
    loaders = ranks_of(ranks, data, batch_size, shuffle=True)
    epochs = [in_lock_step(loaders) for _ in range(2)]
    for steps in epochs:
        assert sorted(samples_in(steps)) == list(range(1000))
        assert {len(steps)} == set(map(len, loaders))
    assert epochs[0] != epochs[1]
    assert loaders[0].epoch == 2


def test_drop_last_leaves_only_whole_batches(data):
    steps = in_lock_step(loaders := ranks_of(3, data, 16, shuffle=True, drop_last=True))
    assert len(steps) == len(loaders[0]) == 20
    assert len(set(samples_in(steps))) == 20 * 48
    assert loaders[0].epoch == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.sampled
@preloaded("torch")
def test_the_order_is_the_same_with_any_workers(data, method, persistent):
    alone = Loader(data, 50, shuffle=True, seed=3)
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    loader = Loader(data, 20, shuffle=True, seed=3, num_workers=2, **options)
    next(iter(loader))
    assert [flat(loader), flat(loader)] == [flat(alone), flat(alone)]
    assert flat(Loader(data, 50, shuffle=True, seed=4)) != flat(Loader(data, 50, shuffle=True))


@pytest.mark.parametrize("mix", ["samples", "batches"])
@pytest.mark.parametrize("seed", range(3))
def test_resumes_on_other_ranks_and_batch_sizes_lose_and_repeat_nothing(scripted, data, mix, seed):
    objects = S3Dataset(numbered(scripted, 90, "objects", first=1000), int)
    chance, state, seen = random.Random(seed), None, collections.defaultdict(list)
    while len(seen[1]) < 1090:
        ranks, batch_size = chance.randint(1, 4), chance.randint(8, 30)
        loaders = ranks_of(ranks, [data, objects], batch_size, shuffle=True, mix=mix)
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(state))
        epoch = loaders[0].epoch
        try:
            seen[epoch] += samples_in(in_lock_step(loaders, chance.randint(1, 9)))
        except safeclient.InvalidArgumentError as error:
            assert "Use another number of ranks" in str(error)
            continue
        [state] = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(state) < 300
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(1090))


@preloaded("torch")
def test_the_state_counts_the_batches_delivered_and_not_those_that_workers_hold(data):
    loader = Loader(data, 10, shuffle=True, num_workers=2)
    first = flat(itertools.islice(loader, 7))
    resumed = Loader(data, 10, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.steps_left, len(resumed)) == (93, 100)
    assert first + flat(resumed) == flat(Loader(data, 10, shuffle=True))


def test_a_resume_downloads_nothing_that_it_skips(scripted, tmp_path, no_stalls):
    prefix = put_shards(scripted, "data", [2000] * 4, size=200)
    main(["index", prefix, "--out", index := "s3://bucket/data.index"])
    loader = Loader(ShardDataset(prefix, id_of, index=index), 100, shuffle=True)
    flat(itertools.islice(loader, 72))
    fetcher = Fetcher(cache=Cache(tmp_path / "an empty disk", "100mb"))
    resumed = Loader(ShardDataset(prefix, id_of, fetcher, index=index), 100, shuffle=True)
    state = loader.state_dict()
    flat(loader)  # so that none of its downloads is still under way
    scripted.forget()
    resumed.load_state_dict(state)
    assert len(flat(resumed)) == 800
    assert 0.1 <= downloaded(scripted) / stored_size(scripted) < 0.2


def test_a_state_saved_after_an_epochs_last_batch_goes_on_with_the_next(data):
    unbroken = Loader(data, 100, shuffle=True)
    batches = iter(unbroken)
    for _ in range(len(unbroken)):
        next(batches)
    state, second = unbroken.state_dict(), flat(unbroken)

    def resumed(*epochs):
        loader = Loader(data, 100, shuffle=True)
        loader.load_state_dict(state)
        assert loader.epoch == 1
        passes = []
        for epoch in epochs:
            if epoch is not None:
                loader.set_epoch(epoch)
            passes.append(flat(loader))
        return passes

    assert resumed(None) == resumed(1) == [second]
    assert resumed(0, 1) == resumed(0, None) == [[], second]


def test_set_epoch_keeps_a_loaded_position_and_never_loses_one(data):
    loader = Loader(data, 100, shuffle=True)
    loader.set_epoch(3)
    whole, state = flat(loader), None
    loader.set_epoch(3)
    assert flat(itertools.islice(loader, 4)) == whole[:400]
    state = loader.state_dict()
    loader.load_state_dict(state)
    for epoch in 0, 4:
        with pytest.raises(ValueError, match=r"range\(loader.epoch, epochs\)"):
            loader.set_epoch(epoch)
    next(iter(loader))
    loader.set_epoch(3)
    assert flat(loader) == whole[400:]


def test_a_look_at_the_data_changes_nothing_but_epochs_cut_short_need_set_epoch(data):
    loader, first = Loader(data, 10, shuffle=True), flat(Loader(data, 10, shuffle=True))
    for _ in range(3):
        next(iter(loader))
    assert flat(loader) == first
    assert flat(itertools.islice(loader, 20)) == flat(itertools.islice(loader, 20))
    with pytest.raises(ValueError, match="set_epoch"):
        next(iter(loader))
    validation = Loader(data, 10)
    assert all(flat(itertools.islice(validation, 20)) == list(range(200)) for _ in range(4))


def test_an_older_pass_stops_when_another_begins(data):
    loader = Loader(data, 10)
    older = iter(loader)
    next(older), next(iter(loader))
    for message in "make two Loaders", "cannot go on":
        with pytest.raises(ValueError, match=message):
            next(older)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.long)])
def test_after_a_failed_batch_the_pass_skips_it_and_a_new_pass_tries_it_again(
    scripted, tmp_path, workers
):
    def failing_once(sample):
        if sample["id"] == 35 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyError("once")
        return sample["id"]

    data = ShardDataset(put_shards(scripted, "data", [100]), failing_once)
    loader = Loader(data, 10, num_workers=workers)
    batches = iter(loader)
    seen = flat(itertools.islice(batches, 3))
    with pytest.raises(KeyError, match="once"):
        next(batches)
    assert seen + flat(batches) == [*range(30), *range(40, 100)]

    (tmp_path / "failed").unlink()
    seen = []
    with pytest.raises(KeyError, match="once"):
        for batch in loader:
            seen += batch.tolist()
    loader.set_epoch(1)
    assert seen + flat(loader) == flat(loader) == list(range(100))


def test_drop_last_never_leaves_out_a_whole_source(data):
    with pytest.raises(ValueError, match="source 1 would never be read"):
        next(iter(Loader([data, Subset(data, range(9))], 10, mix="batches", drop_last=True)))


def test_it_leaves_the_global_random_state_alone(data):
    before = torch.get_rng_state()
    flat(Loader(data, 100, shuffle=True))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_state_is_refused_for_other_data_or_settings_but_not_for_moved_data(scripted, data):
    state = Loader(data, 10, shuffle=True).state_dict()

    def load(source, state=state, **options):
        Loader(source, 10, **{"shuffle": True} | options).load_state_dict(state)

    counts = [300, 1, 450, 249]
    load(ShardDataset(put_shards(scripted, "moved/data", counts, size=200)))
    for shard in range(4):
        text = bytes(scripted.objects["bucket", f"data/{shard:03}.jsonl"].data)
        scripted.put(f"alike/{shard:03}.jsonl", text.replace(b"xx", b"yy"))
    with pytest.raises(ValueError, match="not for these very ones"):
        load(ShardDataset("s3://bucket/alike/"))
    for other in Subset(data, range(999)), [data, data]:
        with pytest.raises(ValueError, match="other data"):
            load(other)
    for options, message in [({"seed": 1}, "another seed"), ({"shuffle": False}, "shuffle")]:
        with pytest.raises(ValueError, match=message):
            load(data, **options)
    for damaged in None, {}, state | {"positions": [1001]}, state | {"epoch": "1"}:
        with pytest.raises(ValueError, match=r"damaged|not what"):
            load(data, damaged)
    with pytest.raises(ValueError, match="newer safeclient"):
        load(data, state | {"version": 2})

    scripted.put("data/002.jsonl", lines(range(301, 751), 200).replace(b"xx", b"yy", 1))
    with pytest.raises(ValueError, match="allow_changes=True"):
        load(ShardDataset("s3://bucket/data/"))
    for changed in "s3://bucket/data/", "s3://bucket/alike/":
        load(ShardDataset(changed), allow_changes=True)


def test_a_state_tells_sets_of_objects_apart(scripted):
    for folder, first in ("train", 0), ("copy", 0), ("other", 50):
        for number in range(9):
            scripted.put(f"{folder}/{number}", b"%d" % (first + number))
    loaders = {
        name: Loader(S3Dataset.from_prefix(f"s3://bucket/{name}/"), 2)
        for name in ("train", "copy", "other")
    }
    loaders["copy"].load_state_dict(loaders["train"].state_dict())
    with pytest.raises(ValueError, match="not for these very ones"):
        loaders["other"].load_state_dict(loaders["train"].state_dict())


def test_splits_of_one_dataset_stay_apart_and_still_read_each_block_once(scripted, data, no_stalls):
    train, validation = random_split(data, [0.9, 0.1], torch.Generator().manual_seed(0))
    scripted.forget()
    seen = samples_in(in_lock_step(ranks_of(2, train, 16, shuffle=True)))
    assert sorted(seen) == sorted(train.indices)
    assert downloaded(scripted) <= 1.03 * stored_size(scripted)
    assert flat(Loader(Subset(validation, [5, -1, 0]), 2)) == [
        validation.indices[at] for at in (5, -1, 0)
    ]


def test_weights_set_the_mix_of_each_step(scripted, data):
    other = ShardDataset(put_shards(scripted, "other", [200], first=1000), id_of)
    steps = in_lock_step(ranks_of(2, [data, other], 10, shuffle=True, weights=[0.7, 0.3]))
    assert [sum(sample >= 1000 for sample in flat(step)) for step in steps] == [6] * 60
    counts = collections.Counter(samples_in(steps))
    assert {counts[sample] for sample in range(1000)} == {0, 1}
    assert {counts[sample] for sample in range(1000, 1200)} == {1, 2}


def test_a_hundred_buckets_each_fill_whole_steps_in_the_memory_of_a_few(tmp_path, monkeypatch):
    monkeypatch.setattr("safeclient._shards.index._SMALL_BLOCK", 2**18)
    buckets = []
    for bucket in range(100):
        path = tmp_path / f"{bucket}.jsonl"
        path.write_bytes(lines(range(bucket * 100, bucket * 100 + 20 + bucket % 7), 20_000))
        buckets.append(ShardDataset(path, id_of, Fetcher(cache=Cache(tmp_path / "c", "200mb"))))
    loaders = ranks_of(2, buckets, 4, shuffle=True, mix="batches")
    steps = in_lock_step(loaders)
    assert all(len({sample // 100 for sample in flat(step)}) == 1 for step in steps)
    assert len(set(samples_in(steps))) == len(samples_in(steps)) == sum(map(len, buckets))
    assert len({step[0][0] // 100 for step in steps[:100]}) > 80
    tracemalloc.start()
    try:
        flat(loaders[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000 * sum(map(len, buckets)) / 8


def test_nodes_with_small_caches_download_the_data_about_once(scripted, tmp_path, no_stalls):
    prefix = put_shards(scripted, "data", [1500] * 4, size=500)
    main(["index", prefix, "--out", index := "s3://bucket/data.index"])
    scripted.forget()
    seen, limit = [], stored_size(scripted) // 4 // 3
    for node in range(4):
        fetcher = Fetcher(cache=Cache(tmp_path / str(node), limit))
        data = ShardDataset(prefix, id_of, fetcher, index=index)
        for batch in Loader(data, 8, shuffle=True, rank=node, world_size=4):
            seen += batch.tolist()
            assert len(seen) % 10 or size_on_disk(tmp_path / str(node)) <= limit
    assert sorted(seen) == list(range(6000))
    assert downloaded(scripted) <= 1.15 * stored_size(scripted)


def test_a_later_epoch_keeps_the_cached_blocks_that_it_is_reading(scripted, tmp_path, no_stalls):
    prefix = put_shards(scripted, "data", [1500] * 2, size=500)
    cache = Cache(tmp_path / "cache", stored_size(scripted) // 2)
    loader = Loader(ShardDataset(prefix, id_of, Fetcher(cache=cache)), 8, shuffle=True)
    flat(loader)
    scripted.forget()
    assert sorted(flat(loader)) == list(range(3000))
    assert downloaded(scripted) < 1.1 * stored_size(scripted)
    assert cache.stats().hits > 0
    assert main(["cache", "verify", str(tmp_path / "cache")]) == 0


def test_later_blocks_are_downloaded_while_the_first_batch_is_in_use(scripted, data):
    scripted.forget()
    batches = iter(Loader(data, 4, shuffle=True))
    next(batches)
    eventually(lambda: downloaded(scripted) > stored_size(scripted) / 2)


def test_a_batchs_blocks_are_downloaded_at_once(scripted, data, no_stalls):
    barrier = threading.Barrier(8)
    scripted.then(*[lambda request, reply: barrier.wait(DEADLINE / 9)] * 8)
    data.__getitems__(range(0, 1000, 125))
    assert not barrier.broken


def test_a_cache_smaller_than_a_block_still_gives_every_sample(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("safeclient._shards.index._SMALL_BLOCK", 2**17)
    fetcher = Fetcher(cache=Cache(tmp_path / "cache", "64kib"))
    data = ShardDataset(put_shards(scripted, "data", [1500] * 2, size=500), id_of, fetcher)
    assert sorted(flat(Loader(data, 8, shuffle=True))) == list(range(3000))
    monkeypatch.setattr("safeclient._shards.known_blocks.MEMORY_BUDGET", 300_000)
    with pytest.raises(safeclient.NoSpaceError, match=r"Its limit is 64.*Raise that"):
        flat(Loader(data, 8, shuffle=True))


def test_objects_are_fetched_ahead_and_once(scripted, no_stalls):
    loader = Loader(S3Dataset(numbered(scripted, 200), int), 8, shuffle=True)
    batches = iter(loader)
    seen = flat(itertools.islice(batches, 2))
    eventually(lambda: len(gets(scripted)) > 40)
    assert sorted(seen + flat(batches)) == list(range(200))
    assert set(gets(scripted).values()) == {1}


def test_a_pickled_loader_keeps_its_place(data):
    loader = Loader(data, 100, shuffle=True)
    flat(loader)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader)


def test_the_launchers_variables_give_the_ranks(data, monkeypatch):
    loader = Loader(data, 100)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (loader.rank, loader.world_size, len(loader)) == (1, 2, 5)
    assert next(iter(loader)).tolist() == list(range(100, 200))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be from 1"),
        ({"batch_size": None}, "batch_size must be an integer"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
        ({"weights": [1, 1]}, "2 weights for 1 sources"),
        ({"weights": [float("nan")]}, "weights must be 0 or more"),
        ({"weights": {0: 1}}, "weights must be a list"),
        ({"mix": "rows"}, "mix is"),
        ({"sampler": [1]}, "takes no sampler"),
        ({"in_order": False}, "needs in_order=True"),
        ({"batch_size": 1, "rank": 0, "world_size": 3}, "last 1 with drop_last=True"),
        ({"batch_size": 2000, "drop_last": True}, "has no step"),
    ],
)
def test_a_wrong_setting_is_explained(data, options, message):
    with pytest.raises(safeclient.InvalidArgumentError, match=message):
        next(iter(Loader(data, **{"batch_size": 4} | options)))


def test_a_wrapper_that_hides_the_blocks_is_refused(data):
    with pytest.raises(ValueError, match=r"ConcatDataset hides .* Loader\(\[a, b\]"):
        Loader(data + data, 4)
    with pytest.raises(ValueError, match="data must be a map-style dataset"):
        Loader("s3://bucket/data/", 4)


@pytest.mark.parametrize("kind", [torch.tensor, np.array], ids=["tensors", "arrays"])
def test_a_list_of_arrays_is_samples_or_sources_only_if_the_program_says_which(kind):
    arrays = [kind([1, 2, 3]), kind([4, 5, 6])]
    with pytest.raises(safeclient.InvalidArgumentError, match=r"Subset\(data, .* weights="):
        Loader(arrays, 2)
    samples = Subset(arrays, range(len(arrays)))
    for loader in Loader(samples, 2), DataLoader(arrays, 2):
        assert [batch.tolist() for batch in loader] == [[[1, 2, 3], [4, 5, 6]]]
    sources = Loader(arrays, 2, weights=[len(each) for each in arrays])
    assert sorted(flat(sources)) == [1, 2, 3, 4, 5, 6]
    assert sources.state_dict()["quotas"] == Loader([range(3)] * 2, 2).state_dict()["quotas"]


class Shifted:
    shift = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.shift


def set_shift(worker):
    get_worker_info().dataset.shift += 100


def shift_each(worker):
    for dataset in get_worker_info().dataset.datasets:
        dataset.shift = 100


def test_a_worker_init_fn_reaches_the_dataset_as_in_a_dataloader():
    options = {"num_workers": 1, "worker_init_fn": set_shift}
    assert flat(Loader(Shifted(), 2, **options)) == [100, 101, 102, 103]
    with pytest.raises(AttributeError, match=r"dataset\.datasets"):
        flat(Loader([Shifted(), Shifted()], 2, **options))
    assert min(flat(Loader([Shifted()] * 2, 2, num_workers=1, worker_init_fn=shift_each))) == 100
