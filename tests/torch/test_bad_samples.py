"""A sample that fails is named, or replaced, and an outage is never hidden."""

# ruff: noqa: E402
import errno
import inspect
import io
import json
import signal
import socket
import traceback
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import botocore.exceptions
import pytest

import safeclient
from safeclient._backends import dead_links
from safeclient._fetcher.base import requests_of
from testbed import faults
from tests.processes import in_child
from tests.torch.support import flat, gets, numbered, only_together

torch = pytest.importorskip("torch")
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
)

from safeclient.torch import ConcatDataset, ObjectDataset, PrefetchBatchSampler, S3Dataset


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
    dataset.replace_within(range(100))
    before = safeclient.job_stats()
    items = [dataset[n] for n in range(100)]
    assert [n for n, item in enumerate(items) if item[0] != n] == [7, 50]
    assert all(item == (item[0], item[0], damaged[item[0]]) for item in items)
    assert ["data/7" in caplog.messages[0], "data/50" in caplog.messages[1]] == [True, True]
    loader = DataLoader(dataset, 8, num_workers=2, collate_fn=list)
    assert [item for batch in loader for item in batch] == items
    assert safeclient.job_stats().since(before).replaced_samples == 4
    assert len(list(dataset)) == 100  # an index past the end is no bad sample


OWN = [1, 7, 2, 50, 98, 99]
GOOD = {1, 2, 98, 99}


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda data: DataLoader(data, 3, sampler=SubsetRandomSampler(OWN)),
        lambda data: DataLoader(data, 2, sampler=OWN, num_workers=2),
        lambda data: DataLoader(data, 1, sampler=OWN, num_workers=1),
        lambda data: DataLoader(data, 1, sampler=OWN),
        lambda data: DataLoader(Subset(data, [1, 2, 98, 99, 7, 50]), 5),
        lambda data: DataLoader(data, batch_sampler=PrefetchBatchSampler(OWN, 2)),
        lambda data: DataLoader(Subset(data, OWN), 2),
        lambda data: DataLoader(Subset(data, range(100)), 2, sampler=OWN),
        lambda data: DataLoader(Subset(data + data, [n + n % 2 * 100 for n in OWN]), 2),
        lambda data: DataLoader(ConcatDataset([Subset(data, OWN)]), 2),
    ],
)
def test_a_substitute_is_from_what_its_loader_reads(damaged, make_loader):
    seen = flat(make_loader(S3Dataset(damaged, int, on_error="replace")))
    assert (len(seen), set(seen)) == (len(OWN), GOOD)


def test_nor_does_a_rank_get_another_ranks_sample(damaged):
    dataset = S3Dataset(damaged, int, on_error="replace")
    for rank in range(4):
        sampler = DistributedSampler(dataset, 4, rank)
        seen = flat(DataLoader(dataset, 5, sampler=sampler))
        assert (len(seen), set(seen)) == (25, set(sampler) - {7, 50})


@pytest.mark.parametrize(
    "read",
    [
        lambda data: [Through(data)[n] for n in OWN],
        lambda data: list(ThreadPoolExecutor(1).map(data.__getitem__, OWN)),
        lambda data: list(Subset(data, OWN)),
        lambda data: flat(DataLoader(data, 1, sampler=[7, 1, 2, 50, 98, 99])),
        lambda data: list(DataLoader(data, None, sampler=OWN)),
        lambda data: flat(DataLoader(Through(data), 2, sampler=OWN)),
    ],
)
def test_where_no_substitute_is_safe_the_error_gives_the_line_to_add(damaged, read):
    dataset = S3Dataset(damaged, int, on_error="replace")
    assert dataset.__getitems__([3, 4]) == [3, 4]  # as a validation loader might have
    with pytest.raises(safeclient.NotFoundError, match=r"data/7.*dataset\.replace_within\("):
        read(dataset)
    dataset.replace_within(range(3, 7), torch.tensor(OWN))
    seen = read(dataset)
    assert (len(seen), set(seen)) == (len(OWN), GOOD)


def test_a_plain_index_is_replaced_from_the_whole_dataset_or_its_declared_split(damaged):
    dataset = S3Dataset(damaged, int, on_error="replace")
    assert dataset[7] in set(dataset) - {7, 50}
    dataset.replace_within(OWN)
    assert {dataset[n] for n in OWN} == GOOD


def test_loaders_that_take_turns_in_one_process_keep_to_their_own_samples(damaged):
    dataset = S3Dataset(damaged, int, on_error="replace")
    train = iter(DataLoader(dataset, 2, sampler=[1, 2, 7]))
    assert next(train).tolist() == [1, 2]
    assert flat(DataLoader(dataset, 2, sampler=[98, 99, 50])) == [98, 99, 98]
    with pytest.raises(safeclient.NotFoundError, match="replace_within"):
        next(train)


@pytest.mark.parametrize(
    "splits, words",
    [([[1, 2], [2]], "2 is in two"), ([[100]], "0 to 99"), ([[0.5]], "indices"), ([5], "indices")],
)
def test_splits_are_checked(damaged, splits, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words):
        S3Dataset(damaged, on_error="replace").replace_within(*splits)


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
        (faults.error(412, "PreconditionFailed"), safeclient.ObjectChangedError),
        (faults.flip_byte(), safeclient.IntegrityError),
    ],
)
def test_an_outage_or_a_refusal_is_never_replaced(scripted, damaged, fault, kind):
    scripted.always(faults.on_key("data/3", fault))
    fetcher = safeclient.S3Fetcher(timeout=1 if kind is safeclient.NoProgressError else 60)
    dataset = S3Dataset(damaged, int, fetcher, on_error="replace")
    with pytest.raises(kind, match="data/3"):
        list(DataLoader(dataset, 4, sampler=[3, 0, 1, 2]))  # first, in case the others time out too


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


@pytest.mark.parametrize("is_given_the_frame", [False, True])
def test_a_helper_that_holds_its_callers_frame_is_no_signal_handler(scripted, is_given_the_frame):
    def require(is_good, given):
        caller = inspect.currentframe().f_back
        if not is_good:
            raise ValueError(f"bad sample at line {caller.f_lineno}")

    def decode(data):
        require(data != b"1", inspect.currentframe() if is_given_the_frame else None)
        return int(data)

    dataset = S3Dataset(numbered(scripted, 3), decode, on_error="replace")
    assert flat(DataLoader(dataset, 3)) == [0, 0, 2]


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


class LabelledPart(Through):
    def __getitem__(self, index):
        return self.dataset[OWN[index]], OWN[index]


class ForwardingPart(LabelledPart):
    def __getattr__(self, name):
        return getattr(self.dataset, name)


@pytest.mark.parametrize("kind", [LabelledPart, ForwardingPart])
def test_a_wrappers_split_and_labels_hold_for_the_substitute(damaged, kind):
    part = kind(S3Dataset(damaged, int, on_error="replace"), 6)
    with pytest.raises(safeclient.NotFoundError, match=r"ConcatDataset\(\[your_dataset"):
        list(DataLoader(part, 6))
    samples, labels = next(iter(DataLoader(ConcatDataset([part]), 6)))
    assert samples.tolist() == labels.tolist() and set(labels.tolist()) == GOOD


class Batching(Through):
    def __getitems__(self, indices):
        return self.dataset.__getitems__(indices)


STACKS = {
    "labels": lambda data: StackDataset(data, range(100)),
    "labels first": lambda data: StackDataset(range(100), data),
    "named": lambda data: StackDataset(image=data, label=range(100)),
    "masks": lambda data: StackDataset(data, S3Dataset([data.urls[0]] * 100, labels=range(100))),
    "twice": lambda data: StackDataset(data, data, range(100)),
    "in a subset": lambda data: Subset(StackDataset(data, range(100)), range(12)),
    "of a subset": lambda data: StackDataset(Subset(data, range(12)), range(12)),
    "of a sum": lambda data: StackDataset(data + data, range(200)),
    "of a wrapper": lambda data: StackDataset(Through(data), range(100)),
    "of one that batches": lambda data: StackDataset(Batching(data), range(100)),
    "in a wrapper": lambda data: Through(StackDataset(data, range(100))),
    "in one that batches": lambda data: Batching(StackDataset(data, range(100))),
}


@pytest.mark.parametrize("has_splits", [False, True])
@pytest.mark.parametrize("name", STACKS)
def test_a_stack_has_whole_pairs_replaced_or_the_error_gives_the_line(damaged, name, has_splits):
    dataset = S3Dataset(damaged, int, on_error="replace")
    if has_splits:
        dataset.replace_within(range(100))
    stack = STACKS[name](dataset)
    with pytest.raises(safeclient.NotFoundError, match=r"data/7.*ConcatDataset\(\[your_dataset"):
        list(DataLoader(stack, 4, sampler=[5, 6, 7, 8]))
    loader = DataLoader(ConcatDataset([stack]), 4, sampler=[5, 6, 7, 8, 7], collate_fn=list)
    assert list(loader) == [[stack[n] for n in (5, 6, 5, 8)], [stack[5]]]


def test_a_stack_keeps_its_labels_with_no_loader_too(damaged):
    stack = StackDataset(S3Dataset(damaged, int, on_error="replace"), range(100))
    with pytest.raises(safeclient.NotFoundError, match="StackDataset would pair"):
        stack.__getitems__([6, 7])
    stack.datasets[0].replace_within(range(100))
    with pytest.raises(safeclient.NotFoundError, match="StackDataset would pair"):
        stack[7]


def test_the_pairs_of_a_batch_are_fetched_at_once(scripted, no_hedges):
    images = S3Dataset(numbered(scripted, 8), int, on_error="replace")
    masks = S3Dataset(numbered(scripted, 8, first=8), int)
    barrier = only_together(scripted, 16)
    batch = next(iter(DataLoader(ConcatDataset([StackDataset(images, masks)]), 8)))
    assert [each.tolist() for each in batch] == [[*range(8)], [*range(8, 16)]]
    assert (barrier.broken, gets(scripted).total()) == (False, 16)


def test_a_key_that_only_the_sampler_can_make_gives_way_to_another_of_its_batch(damaged):
    class Sized(S3Dataset):
        def __getitem__(self, key):
            return super().__getitem__(key[1]), key[1]

    dataset = Sized(damaged, int, on_error="replace")
    assert dataset.__getitems__([(224, 6), (224, 7), (224, 8)]) == [(6, 6), (6, 6), (8, 8)]


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


def links(server, count):
    return [url.replace("s3:/", server.endpoint) for url in numbered(server, count)]


@pytest.mark.parametrize("how", ["plain", "cached", "as_paths"])
def test_dead_links_are_replaced_without_waiting_for_the_timeout(
    scripted, closed_port, tmp_path, monkeypatch, how
):
    def allow_giving_up(request, reply, seconds=dead_links._SECONDS_OF_RETRIES):
        """Not before the retry, for which a slow first answer would leave no time."""
        if gets(scripted)["data/2"] > 1:
            dead_links._SECONDS_OF_RETRIES = seconds

    monkeypatch.setattr(dead_links, "_SECONDS_OF_RETRIES", 30)
    urls = links(scripted, 16)
    urls[4] = f"http://127.0.0.1:{closed_port}/4"
    scripted.always(
        allow_giving_up,
        faults.on_key("data/1", faults.error(403, "No")),
        faults.on_key("data/2", faults.error(500, "No")),
        faults.on_key("data/3", faults.error(302, "Found", {"location": urls[3]})),
    )
    cache = None if how == "plain" else safeclient.Cache(tmp_path, "1mb")
    fetcher = safeclient.Fetcher(timeout=3600, cache=cache)  # longer than a test may take
    decode = (lambda path: int(path.read_bytes())) if how == "as_paths" else int
    dataset = ObjectDataset(urls, decode, fetcher, as_paths=how == "as_paths", on_error="replace")
    seen = flat(DataLoader(dataset, 8))
    assert (len(seen), set(seen)) == (16, {0, *range(5, 16)})
    assert gets(scripted)["data/2"] > 1


@pytest.mark.parametrize(
    "fault",
    [
        faults.error(412, "PreconditionFailed"),
        faults.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\nConnection: close\r\n\r\n1"),
    ],
)
def test_a_link_that_seems_to_change_under_every_read_is_dead(scripted, fault):
    urls, fetcher = links(scripted, 4), safeclient.Fetcher()
    scripted.always(faults.on_key("data/3", fault))
    with pytest.raises(safeclient.ObjectChangedError):
        ObjectDataset(urls, int, fetcher)[3]
    dataset = ObjectDataset(urls, int, fetcher, on_error="replace")
    assert flat(DataLoader(dataset, 4)) == [0, 1, 2, 0]


@pytest.mark.parametrize("status", [403, 412, 500])
def test_an_outage_of_the_web_stops_at_the_error_rate(scripted, status):
    dataset = ObjectDataset(links(scripted, 64), int, safeclient.Fetcher(), on_error="replace")
    batches = iter(DataLoader(dataset, 16))
    next(batches)
    if status == 500:  # which is tried again until the time is up
        requests_of(dataset.fetcher).timeout = 1.5
    scripted.always(faults.error(status, "No"))
    with pytest.raises(safeclient.SafeClientError, match="too many samples fail"):
        next(batches)


@pytest.mark.parametrize("batch_size", [2, 16])
def test_a_short_outage_of_the_web_is_waited_for(scripted, monkeypatch, batch_size):
    def fail_at_first(request, reply):
        if gets(scripted)[request.key] <= 2:
            faults.error(500, "No")(request, reply)

    dataset = ObjectDataset(links(scripted, 16), int, safeclient.Fetcher(), on_error="replace")
    scripted.always(fail_at_first)
    monkeypatch.setattr("safeclient._backends.dead_links._SECONDS_OF_RETRIES", 0)
    assert len(next(iter(DataLoader(dataset, batch_size)))) == batch_size


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_changed_data_is_never_a_bad_sample(scripted, is_wrapped):
    def decode(data):
        changed = safeclient.ObjectChangedError("changed")
        changed.url, changed.status = urls[1], 412
        if data == b"1":
            raise caused_by(changed) if is_wrapped else changed
        return int(data)

    urls = numbered(scripted, 4)
    dataset = ObjectDataset(urls, decode, on_error="replace", max_error_rate=1)
    with pytest.raises(RuntimeError if is_wrapped else safeclient.ObjectChangedError):
        list(DataLoader(dataset, 4))
