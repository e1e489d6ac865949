"""A sample that fails is named, or replaced, and an outage is never hidden."""

# ruff: noqa: E402
import errno
import io
import json
import signal
import traceback
import urllib.error

import botocore.exceptions
import pytest

import safeclient
from testbed import faults
from tests.processes import in_child
from tests.torch.support import flat, numbered

torch = pytest.importorskip("torch")
from torch.utils.data import (
    DataLoader,
    Subset,
)

from safeclient.torch import ConcatDataset, ObjectDataset, S3Dataset


def caused_by(cause):
    (error := RuntimeError()).__cause__ = cause
    return error


def formatted(error, caplog):
    return "".join(traceback.format_exception(error)) + caplog.text


@pytest.mark.parametrize(
    "transform, kind",
    [
        (int, ValueError),
        (json.loads, json.JSONDecodeError),
        (lambda data: b"\xff".decode(), UnicodeDecodeError),
        (lambda data: {}["label"], KeyError),
        (lambda data: open("/nowhere"), FileNotFoundError),  # noqa: SIM115
    ],
)
def test_a_transforms_error_keeps_its_type_and_names_the_object(scripted, caplog, transform, kind):
    url = scripted.put("photo\x1b.jpg", b"?")
    with pytest.raises(kind) as caught:
        S3Dataset([url], transform)[0]
    assert type(caught.value) is kind
    assert "s3://bucket/photo\\x1b.jpg" in formatted(caught.value, caplog)
    assert kind is not KeyError or caught.value.args == ("label",)


def test_a_decoders_error_comes_through_a_worker_without_a_signature(nginx):
    from PIL import Image, UnidentifiedImageError

    (nginx.files / "broken.jpg").write_bytes(b"no picture")
    urls = [f"{nginx.endpoint}/broken.jpg?X-Amz-Signature=secret"]
    dataset = ObjectDataset(urls, lambda data: Image.open(io.BytesIO(data)))
    with pytest.raises(UnidentifiedImageError, match=r"broken\.jpg") as caught:
        list(DataLoader(dataset, num_workers=1))
    assert "secret" not in str(caught.value)


@pytest.fixture
def damaged(scripted):
    urls = numbered(scripted, 100)
    del scripted.objects["bucket", "data/7"]
    scripted.put("data/50", b"damaged")
    return urls


def test_a_replacement_is_the_same_everywhere_and_brings_its_label(damaged, caplog):
    dataset = S3Dataset(damaged, int, labels=range(100), with_url=True, on_error=" Replace")
    before = safeclient.job_stats()
    items = [dataset[n] for n in range(100)]
    assert [n for n, item in enumerate(items) if item[0] != n] == [7, 50]
    assert all(item == (item[0], item[0], damaged[item[0]]) for item in items)
    assert ["data/7" in caplog.messages[0], "data/50" in caplog.messages[1]] == [True, True]
    loader = DataLoader(dataset, 8, num_workers=2, collate_fn=list)
    assert [item for batch in loader for item in batch] == items
    assert safeclient.job_stats().since(before).replaced_samples == 4
    assert len(list(dataset)) == 100  # an index past the end is no bad sample


def test_a_substitute_is_from_its_own_split(damaged):
    dataset = S3Dataset(damaged, int, on_error="replace", max_error_rate=1)
    for own in [[7, 50, 1, 2], [7, 50, 98, 99]]:
        for part in (
            Subset(dataset, own),
            Subset(dataset + dataset, own),
            ConcatDataset([Subset(dataset, own)]),
        ):
            assert {part[0], part[1], *flat(DataLoader(part, 4))} == set(own[2:])


def test_what_a_subclass_adds_is_the_substitutes_too(damaged):
    class Captioned(S3Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, index):
            return super().__getitem__(2 * index), 2 * index

    samples, captions = next(iter(DataLoader(Captioned(damaged, int, on_error="replace"), 50)))
    assert samples.tolist() == captions.tolist() and 50 not in captions


@pytest.mark.parametrize(
    "fault, kind",
    [
        (faults.error(403, "AccessDenied"), safeclient.AccessDeniedError),
        (faults.error(503, "ServiceUnavailable"), safeclient.NoProgressError),
        (faults.error(404, "NoSuchBucket"), safeclient.NotFoundError),
        (faults.flip_byte(), safeclient.IntegrityError),
    ],
)
def test_an_outage_or_a_refusal_is_never_replaced(scripted, damaged, fault, kind):
    scripted.always(faults.on_key("data/3", fault))
    dataset = S3Dataset(damaged, int, safeclient.S3Fetcher(timeout=1), on_error="replace")
    with pytest.raises(kind, match="data/3"):
        list(DataLoader(dataset, 4))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.EMFILE, "full"),
        ConnectionError(),
        urllib.error.URLError("down"),
        botocore.exceptions.ClientError({}, "get"),
        caused_by(PermissionError()),
        torch.OutOfMemoryError(),
    ],
)
def test_nor_is_the_machines_lack_of_something(damaged, error):
    def transform(data):
        if data == b"0":
            raise error

    with pytest.raises(type(error)):
        S3Dataset(damaged, transform, on_error="replace")[0]


def test_nor_is_what_a_signal_handler_raises(damaged):
    def handler(number, frame):
        raise RuntimeError("pre-empted")

    def read():
        signal.signal(signal.SIGUSR1, handler)
        S3Dataset(
            damaged,
            lambda data: data == b"0" and signal.raise_signal(signal.SIGUSR1),
            on_error="replace",
        )[0]

    with pytest.raises(RuntimeError, match=r"^pre-empted$"):
        in_child(read)


@pytest.mark.parametrize(
    "every, rate, stops", [(50, 0.05, False), (5, 0.05, True), (5, 0.4, False), (1, 1, True)]
)
def test_it_stops_when_too_many_fail(scripted, every, rate, stops):
    def decode(data):
        return 1 // (int(data) % every)

    dataset = S3Dataset(numbered(scripted, 300), decode, on_error="replace", max_error_rate=rate)
    if stops:
        with pytest.raises(ZeroDivisionError, match=r"data/\d+.*not replaced"):
            list(DataLoader(dataset, 32))
    else:
        assert len(flat(DataLoader(dataset, 32))) == 300


def test_a_decoder_gets_a_pinned_file_in_a_cache_that_is_too_small_for_a_batch(scripted, tmp_path):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb"))
    urls = [scripted.put(str(n), bytes([n]) * 200_000) for n in range(24)]

    def decode(path):
        [fetcher.get(url) for url in urls[:6]]  # which would push out a file that is not pinned
        assert fetcher.cache.stats().bytes <= 2**20
        return path.read_bytes()[-1]

    dataset = S3Dataset(urls, decode, fetcher, as_paths=True)
    assert flat(DataLoader(dataset, 12, num_workers=2)) == list(range(24))


def test_paths_need_a_transform_and_a_cache_which_variables_can_give(
    damaged, tmp_path, set_variables
):
    for wrong, words in [
        ({}, "needs a transform"),
        ({"transform": str, "fetcher": safeclient.S3Fetcher()}, "needs a cache"),
        ({"transform": str}, "SAFECLIENT_CACHE_LIMIT"),
        ({"on_error": "skip"}, "on_error"),
        ({"max_error_rate": 5}, "max_error_rate"),
    ]:
        with pytest.raises(safeclient.InvalidArgumentError, match=words):
            S3Dataset(damaged, as_paths=True, **wrong)
    set_variables({"SAFECLIENT_CACHE_DIR": str(tmp_path), "SAFECLIENT_CACHE_LIMIT": "1mb"})
    dataset = S3Dataset(damaged, str, as_paths=True, on_error="replace")
    assert all(path.startswith(str(tmp_path)) for path in dataset.__getitems__(range(10)))


class Through(torch.utils.data.Dataset):
    def __init__(self, dataset, length=100):
        self.dataset, self.length = dataset, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.dataset[index]


def test_a_split_above_a_wrapper_does_not_leak_either(damaged):
    dataset = S3Dataset(damaged, int, on_error="replace", max_error_rate=1)
    assert flat(DataLoader(Subset(Through(dataset), [7, 50, 1]), 3)) == [1, 1, 1]
    with pytest.raises(safeclient.NotFoundError, match="not replaced"):  # its keys are unknown
        Subset(Through(dataset, 60), [7, 1])[0]


def test_a_key_that_only_the_sampler_can_make_gives_way_to_another_of_its_batch(damaged):
    class Sized(S3Dataset):
        def __getitem__(self, key):
            return super().__getitem__(key[1]), key[1]

    dataset = Sized(damaged, int, on_error="replace")
    assert dataset.__getitems__([(224, 6), (224, 7), (224, 8)]) == [(6, 6), (8, 8), (8, 8)]
