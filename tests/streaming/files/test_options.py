"""Full URLs, samples that fail, and signatures that name every argument."""

# ruff: noqa: E402
import inspect

import pytest

streaming = pytest.importorskip("streaming")

from torch.utils.data import Subset

import safeclient
from safeclient.streaming import Stream, StreamingDataset, StreamingFileDataset
from tests.streaming.support import epoch, file_arguments, ids, loader, write_files


def pointing_to(folder, paths, **arguments):
    with streaming.MDSWriter(out=str(folder / "shards"), columns={"content_path": "str"}) as out:
        for path in paths:
            out.write({"content_path": path})
    return StreamingFileDataset(
        local=str(folder / "shards"),
        extra_local=folder / "files",
        batch_size=4,
        num_canonical_nodes=1,
        **arguments,
    )


def test_columns_may_hold_urls_of_any_store_and_paths_beside_them(bucket, gs_root, nginx, tmp_path):
    (nginx.files / "clip").write_bytes(b"web")
    safeclient.Fetcher().put(f"{gs_root}clip", b"gcs")
    bucket.put("clips/near", b"near")
    paths = [bucket.put("far", b"far"), f"{gs_root}clip", f"{nginx.endpoint}/clip?token=a", "near"]
    dataset = pointing_to(tmp_path, paths, full_urls=True, extra_remote=bucket.url("clips"))
    assert [each["content"] for each in epoch(loader(dataset, 1))] == [
        b"far",
        b"gcs",
        b"web",
        b"near",
    ]
    assert dataset.cache.stats().entries == 4


@pytest.mark.parametrize("path", ["/etc/passwd", "file:///etc/passwd", "relative"])
def test_full_urls_open_no_local_file(tmp_path, path):
    with pytest.raises(safeclient.InvalidArgumentError, match="a store's URL"):
        pointing_to(tmp_path, [path], full_urls=True)[0]


def test_without_the_option_a_url_is_refused_with_the_fix(tmp_path):
    dataset = pointing_to(tmp_path, ["https://host/a?token=secret"], extra_remote=tmp_path)
    with pytest.raises(safeclient.InvalidArgumentError, match="full_urls=True") as caught:
        dataset[0]
    assert "secret" not in str(caught.value)


def failing_at(numbers):
    def transform(sample):
        return sample if sample["id"] not in numbers else 1 // 0

    return transform


def test_a_transforms_error_names_its_file_or_is_replaced(tmp_path):
    arguments = file_arguments(write_files(tmp_path / "source", 40), tmp_path) | {"batch_size": 4}
    with pytest.raises(ZeroDivisionError, match=r"sample 7, .*/7\.bin"):
        epoch(loader(StreamingFileDataset(**arguments, transform=failing_at({7}))))
    before = safeclient.job_stats()
    dataset = StreamingFileDataset(**arguments, transform=failing_at({7}), on_error="replace")
    seen, stats = ids(epoch(loader(dataset))), safeclient.job_stats().since(before)
    assert (len(seen), 7 in seen, stats.replaced_samples, dataset.replaced_samples) == (
        40,
        False,
        1,
        1,
    )
    assert stats.wait_seconds > 0 and stats.cache_hits + stats.cache_misses >= 41
    with pytest.raises(ZeroDivisionError, match="too many samples fail"):
        list(StreamingFileDataset(**arguments, transform=failing_at(range(20)), on_error="replace"))


@pytest.mark.parametrize(
    "ours, stock",
    [
        (Stream, streaming.Stream),
        (StreamingDataset, streaming.StreamingDataset),
        (StreamingFileDataset, StreamingDataset),
    ],
)
def test_a_signature_names_all_that_the_class_takes(ours, stock):
    assert set(inspect.signature(ours).parameters) >= set(inspect.signature(stock).parameters)
    assert set(inspect.getfullargspec(ours.__init__).kwonlyargs) >= {"split", "keep_zip", "fetcher"}


def test_the_defaults_in_a_signature_are_those_in_force(tmp_path, monkeypatch):
    arguments = file_arguments(write_files(tmp_path / "source", 40), tmp_path)
    arguments |= {"batch_size": 4, "shuffle": True}
    bound = inspect.signature(StreamingFileDataset).bind(**arguments)
    bound.apply_defaults()
    assert ids(StreamingFileDataset(**bound.kwargs)) == ids(StreamingFileDataset(**arguments))
    monkeypatch.setenv("SAFECLIENT_TIMEOUT", "7")
    dataset = StreamingFileDataset(**arguments)
    assert dataset.download_timeout == dataset.streams[0].download_timeout == 7


def test_when_no_substitute_is_good_the_error_keeps_its_type(tmp_path):
    arguments = file_arguments(write_files(tmp_path / "source", 100), tmp_path)
    arguments |= {"on_error": "replace", "max_error_rate": 1}
    with pytest.raises(ZeroDivisionError, match="no good sample"):
        list(StreamingFileDataset(**arguments, batch_size=1, transform=failing_at(range(100))))


def test_a_sample_that_is_read_by_index_is_replaced_only_within_its_split(tmp_path):
    arguments = file_arguments(write_files(tmp_path / "source", 40), tmp_path)
    dataset = StreamingFileDataset(**arguments, transform=failing_at({7}), on_error="replace")
    assert ids([dataset[7]]) != [7]
    with pytest.raises(ZeroDivisionError, match=r"dataset\.replace_within\("):
        Subset(dataset, [7, 30])[0]
    dataset.replace_within(range(7), [7, 30])
    assert ids([dataset[7]]) == [30]
