"""Our classes against the stock ones: the same samples in the same order."""

# ruff: noqa: E402
import itertools

import pytest

streaming = pytest.importorskip("streaming")

import safeclient.streaming as ours
from tests.streaming.support import (
    RECORD,
    content_of,
    disk_use,
    epoch,
    file_arguments,
    first_in_short,
    ids,
    keep_stock_apart,
    loader,
    on_ranks,
    text_of,
    write_files,
    write_shards,
)

SHUFFLED = {"batch_size": 4, "shuffle": True, "shuffle_seed": 7, "shuffle_block_size": 40}


@pytest.mark.sampled
@pytest.mark.parametrize("writer", ["MDSWriter", "JSONWriter", "CSVWriter"])
@pytest.mark.parametrize("compression, keep_zip", [(None, False), ("zstd", False), ("gz", True)])
def test_core_formats_give_the_samples_and_files_of_stock(tmp_path, writer, compression, keep_zip):
    write_shards(tmp_path / "remote/train", 60, writer, compression=compression, hashes=["sha1"])
    arguments = SHUFFLED | {"split": "train", "validate_hash": "sha1", "keep_zip": keep_zip}

    def read(module):
        local = tmp_path / module.__name__
        dataset = module.StreamingDataset(
            remote=str(tmp_path / "remote"), local=str(local), **arguments
        )
        epochs = [list(dataset), list(dataset)]
        assert dataset.cache_usage == disk_use(local)
        files = {path.name: path.read_bytes() for path in (local / "train").iterdir()}
        assert bool(files.pop(RECORD, None)) == (module is ours)
        return epochs, len(dataset), files

    result = read(ours)
    assert result == read(streaming)
    assert sorted(ids(result[0][0])) == list(range(60))
    assert result[0][0] != result[0][1]


@pytest.mark.parametrize(
    "weights, options",
    [
        ([{"proportion": 0.7}, {"proportion": 0.3}], {"epoch_size": 150}),
        ([{"repeat": 2.5}, {"choose": 30}], {"batching_method": "stratified"}),
        ([{}, {}], {"batching_method": "per_stream", "shuffle_algo": "py1br"}),
    ],
)
def test_weighted_streams_mix_as_in_stock(tmp_path, weights, options):
    remotes = [write_shards(tmp_path / f"remote{i}", 60, first=1000 * i) for i in range(2)]

    def read(module, stream_classes):
        streams = [
            make(remote=remote, local=f"{remote}-{module.__name__}", **weight)
            for make, remote, weight in zip(stream_classes, remotes, weights, strict=True)
        ]
        return epoch(loader(module.StreamingDataset(streams=streams, **SHUFFLED, **options)))

    samples = read(ours, [ours.Stream, streaming.Stream])
    assert samples == read(streaming, [streaming.Stream] * 2)
    assert {number // 1000 for number in ids(samples)} == {0, 1}


@pytest.mark.parametrize("per_node, replication", first_in_short((2, None), (1, None), (2, 2)))
def test_core_ranks_and_workers_get_the_order_of_stock(tmp_path, bucket, per_node, replication):
    folder = write_shards(tmp_path / "remote", 150, compression="zstd")
    url = bucket.put_folder(folder, "data")

    def read(module, remote, **limit):
        def rank_reads(rank):
            if per_node == 1:
                keep_stock_apart()  # or the two nodes would share one barrier
            dataset = module.StreamingDataset(
                remote=remote,
                local=str(tmp_path / f"{module.__name__}-{rank // per_node}"),
                replication=replication,
                **SHUFFLED,
                **limit,
            )
            batches = loader(dataset)
            return [epoch(batches), epoch(batches)]

        return on_ranks(rank_reads, per_node=per_node)

    by_rank = read(ours, url, cache_limit="48kb")
    seen = [sample for epochs in by_rank for sample in epochs[0]]
    assert set(ids(seen)) == set(range(150))
    assert all(sample["text"] == text_of(sample["id"]) for sample in seen)
    assert by_rank == read(streaming, folder)


def test_core_resumption_mid_epoch_matches_stock(tmp_path):
    remote = write_shards(tmp_path / "remote", 120)
    folders = (str(tmp_path / str(number)) for number in itertools.count())

    def batches(module, state=None):
        dataset = module.StreamingDataset(remote=remote, local=next(folders), **SHUFFLED)
        result = streaming.StreamingDataLoader(dataset, batch_size=4, num_workers=2, timeout=60)
        if state:
            result.load_state_dict(state)
        return result

    def numbers(batches):
        return [number for batch in batches for number in batch["id"].tolist()]

    def interrupted(module):
        first = batches(module)
        numbers(first)
        return numbers(itertools.islice(first, 10)), first.state_dict()

    head, state = interrupted(ours)
    stock_head, stock_state = interrupted(streaming)
    assert (head, state) == (stock_head, stock_state | {"samples_per_stream": [120]})
    resumed, stock = batches(ours, state), batches(streaming, state)
    tail = numbers(resumed)
    assert sorted(head + tail) == list(range(120))
    assert [tail, numbers(resumed)] == [numbers(stock), numbers(stock)]


def test_core_file_dataset_matches_webvid_with_its_defaults(tmp_path):
    source = write_files(tmp_path / "source", 150)

    def read(make, name):
        arguments = file_arguments(source, tmp_path / name)
        del arguments["num_canonical_nodes"]
        return epoch(loader(make(**arguments, shuffle=True, batch_size=4)))

    samples = read(ours.StreamingFileDataset, "ours")
    assert samples == read(streaming.multimodal.StreamingOutsideGIWebVid, "stock")
    assert [sample["content"] for sample in samples] == list(map(content_of, ids(samples)))
    assert len(samples) >= 150


def test_random_access_takes_what_stock_takes(tmp_path):
    remote = write_shards(tmp_path / "remote")
    dataset = ours.StreamingDataset(remote=remote, local=tmp_path / "local", cache_limit="32 KiB")
    assert ids([dataset[199], dataset[-200], *dataset[5:150:70], *dataset[[90, 3]]]) == [
        *(199, 0, 5, 75, 145, 90, 3)
    ]
    with pytest.raises(IndexError):
        dataset[200]
