"""`open(url, "wb")`."""

import concurrent.futures
import contextlib
import csv
import gc
import gzip
import io
import itertools
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile

import numpy
import psutil
import pytest

import safeclient
from safeclient._backends.base import MOST_PARTS, PART_SIZES
from safeclient._transfer import stream
from testbed import faults
from tests.data import noise
from tests.processes import DEADLINE, eventually, in_background, in_child, in_threads

URL, DATA = "s3://bucket/key", noise(4500)


@pytest.fixture
def fetcher(scripted, small_upload_parts):
    return safeclient.S3Fetcher()


def is_untouched(scripted):
    return not scripted.objects and not scripted.writes.unfinished


def test_the_standard_library_writes_through_it(fetcher):
    with fetcher.open(URL, "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a", DATA)
    assert zipfile.ZipFile(fetcher.open(URL)).read("a") == DATA
    with fetcher.open(URL, "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(__file__, "a")
    assert tarfile.TarFile(fileobj=fetcher.open(URL)).getnames() == ["a"]
    with fetcher.open(URL, "wb") as file, gzip.GzipFile(fileobj=file, mode="wb") as packed:
        shutil.copyfileobj(io.BytesIO(DATA), packed)
    assert gzip.decompress(fetcher.get(URL)) == DATA
    with fetcher.open(URL, "wb") as file:
        numpy.save(file, array := numpy.arange(900.0).reshape(30, 30).T)
    assert (numpy.load(fetcher.open(URL)) == array).all()
    with fetcher.open(URL, "wb") as file:
        csv.writer(io.TextIOWrapper(file, newline="")).writerow("ab")  # a wrapper that is dropped
        file.writelines([b"c", bytearray(b"d")])
    assert fetcher.get(URL) == b"a,b\r\ncd"


@pytest.mark.parametrize(
    ("wrap", "raised", "seen"),
    [
        (io.TextIOWrapper, KeyError, KeyError),
        (io.TextIOWrapper, SystemExit, safeclient.TransferError),  # which would be exit status 0
        (io.BufferedWriter, KeyError, safeclient.TransferError),
        (contextlib.closing, KeyError, safeclient.TransferError),
        (contextlib.closing, KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_an_exception_in_a_wrappers_block_stores_nothing(scripted, fetcher, wrap, raised, seen):
    with pytest.raises(seen), wrap(fetcher.open(URL, "wb")) as file:
        file.write("text" * 4000 if wrap is io.TextIOWrapper else DATA * 4)
        raise raised
    assert is_untouched(scripted)


def test_a_close_that_stores_nothing_raises_every_time(scripted, fetcher):
    def write_last_words():
        log.write(b"crashed")
        log.close()

    log = fetcher.open(URL, "wb")
    with pytest.raises(safeclient.TransferError, match="commit"), contextlib.ExitStack() as stack:
        stack.callback(write_last_words)
        raise KeyError
    for call in log.close, log.commit:
        with pytest.raises(safeclient.TransferError, match="not stored"):
            call()
    assert is_untouched(scripted)


def test_a_save_because_of_an_exception_is_stored(scripted, fetcher):
    @contextlib.contextmanager
    def saving_on_failure():
        try:
            yield
        finally:
            with fetcher.open(URL, "wb") as file:
                file.write(DATA)

    log = fetcher.open(f"{URL}.log", "wb")
    try:
        with saving_on_failure():
            raise KeyError
    except KeyError:
        log.commit()
        log.close()
    assert (fetcher.get(URL), fetcher.get(f"{URL}.log")) == (DATA, b"")


def test_only_the_exception_that_came_after_the_open_counts(scripted, fetcher):
    try:
        raise KeyError
    except KeyError:
        file = fetcher.open(URL, "wb")
    with pytest.raises(KeyError), io.TextIOWrapper(file) as text:
        text.write("half")
        raise KeyError
    assert is_untouched(scripted)
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        file = fetcher.open(URL, "wb")
        stack.callback(file.__exit__, None, None, None)  # its own block ends cleanly
        raise KeyError
    assert fetcher.exists(URL)


@pytest.mark.parametrize("wrap", [lambda file: file, io.TextIOWrapper, io.BufferedWriter])
def test_a_dropped_file_stores_nothing_and_says_so(scripted, fetcher, caplog, wrap):
    gc.disable()
    try:
        file = fetcher.open(URL, "wb")
        file.write(DATA)
        file = wrap(file)
        del file
    finally:
        gc.enable()
    assert is_untouched(scripted)
    assert "dropped without being closed" in caplog.text


LEFT_OPEN = """
import atexit, sys, safeclient
atexit.register(lambda: closed_late.close())
forgotten, closed_late = (safeclient.S3Fetcher().open(f"s3://bucket/{n}", "wb") for n in "ab")
for file in forgotten, closed_late:
    file.write(bytes(6 * 2**20))
"""


def test_what_is_still_open_after_the_exit_handlers_is_aborted(scripted):
    subprocess.run([sys.executable, "-c", LEFT_OPEN], check=True, timeout=DEADLINE)
    assert (list(scripted.objects), scripted.writes.unfinished) == ([("bucket", "b")], {})


def test_a_swallowed_failure_comes_again_at_the_close(scripted, fetcher):
    scripted.always(faults.on("part", None, faults.error(403, "AccessDenied")))
    file = fetcher.open(URL, "wb")
    with pytest.raises(safeclient.AccessDeniedError):
        for _ in range(10_000):
            file.write(DATA[:1000])
    for call in lambda: file.write(b"more"), file.close, file.close:
        with pytest.raises(safeclient.AccessDeniedError):
            call()
    assert file.closed and is_untouched(scripted)


def test_a_closed_or_aborted_file_takes_no_more(scripted, fetcher):
    with fetcher.open(URL, "wb") as file:
        file.write(DATA)
        file.abort()
    assert is_untouched(scripted)
    with fetcher.open(URL, "xb") as other:
        other.close()
    for each in file, other:
        with pytest.raises(ValueError, match="is closed"):
            each.write(b"late")
    with pytest.raises(FileExistsError):
        fetcher.open(URL, "xb").close()


def test_a_forked_child_leaves_the_upload_to_its_parent(fetcher):
    def meddle():
        with pytest.raises(safeclient.InvalidArgumentError, match="process that opened it"):
            file.close()
        file.abort()

    with fetcher.open(URL, "wb") as file:
        file.write(DATA)
        in_child(meddle)
        file.write(DATA)
    assert fetcher.get(URL) == DATA * 2


def test_threads_writes_are_never_interleaved(fetcher):
    letters = itertools.count(97)
    with fetcher.open(URL, "wb") as file:
        in_threads(4, lambda: file.write(bytes([next(letters)]) * 4500))
    assert sorted(len(list(run)) for _, run in itertools.groupby(fetcher.get(URL))) == [4500] * 4


def test_parts_leave_together_and_a_writer_waits_for_a_free_buffer(scripted, fetcher):
    released = threading.Event()
    scripted.always(faults.on("part", *[lambda *_: released.wait(DEADLINE)] * 9))
    file = fetcher.open(URL, "wb")
    writing = in_background(file.write, DATA * 2)
    eventually(lambda: len(scripted.requests) == 4)
    assert not concurrent.futures.wait([writing], 0.3).done
    assert len(scripted.requests) == 4
    released.set()
    writing.result(DEADLINE)
    file.close()
    assert fetcher.get(URL) == DATA * 2


def test_parts_grow_far_enough_for_5_tib():
    sizes = [size for size, _ in stream._STAGES]
    assert sum(sizes) * MOST_PARTS // len(sizes) >= 5 * 2**40
    assert PART_SIZES[0] <= min(sizes) < max(sizes) <= PART_SIZES[1]


def test_parts_grow_until_their_number_is_used_up(scripted, fetcher, monkeypatch):
    monkeypatch.setattr(stream, "MOST_PARTS", 9)
    monkeypatch.setattr(stream, "_STAGES", [(100, 3), (400, 2), (1000, 2)])
    with fetcher.open(URL, "wb") as file:
        file.write(DATA)
    parts = sorted((int(r.query["partNumber"]), len(r.body)) for r in scripted.requests[1:-1])
    assert [size for _, size in parts] == [100] * 3 + [400] * 3 + [1000] * 3
    with pytest.raises(ValueError, match="4,500 bytes: pass a larger part_size"):
        fetcher.open(URL, "wb").write(DATA + b"x")
    assert (fetcher.get(URL), scripted.writes.unfinished) == (DATA, {})


def test_a_part_size_is_kept_to(scripted):
    with safeclient.S3Fetcher().open(URL, "wb", part_size="6 MiB") as file:
        file.write(bytes(13 * 2**20))
    sizes = sorted(
        len(each.body) // 2**20 for each in scripted.requests if each.operation == "part"
    )
    assert sizes == [1, 6, 6]


@pytest.mark.parametrize(
    "arguments",
    [{"mode": "w"}, {"mode": "ab"}, {"tags": {"a": "b"}}, {"mode": "wb", "part_size": "1mb"}],
)
def test_a_wrong_mode_or_size_is_refused(fetcher, arguments):
    with pytest.raises(safeclient.InvalidArgumentError):
        fetcher.open(URL, **arguments)


def test_memory_is_bounded_and_given_back(scripted):
    def write():
        gc.disable()
        fetcher, piece, memory = safeclient.S3Fetcher(), noise(2**20), psutil.Process().memory_info
        fetcher.put(URL, b"")
        before, peak = memory().rss, 0
        with fetcher.open(URL, "wb") as file:
            for _ in range(250):
                file.write(piece)
                peak = max(peak, memory().rss)
        eventually(lambda: memory().rss - before < 15 * 2**20)  # the last jobs may still be ending
        return (peak - before) / 2**20

    scripted.upload_rate = 20 * 2**20  # so that the buffers fill up
    assert 5 < in_child(write) < 100
